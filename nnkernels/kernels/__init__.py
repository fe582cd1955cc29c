"""Kernels: the protocol and its algebra, networks' kernels, and the classic ones."""
