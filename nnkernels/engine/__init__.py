"""How a network's kernel matrix is computed: one lowered program, and three executors of it."""
