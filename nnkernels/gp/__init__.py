"""What is done with a kernel: solvers, regression and classification."""
