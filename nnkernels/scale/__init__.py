"""Kernel matrices beyond memory and beyond one process: tiles, their store, and Dask."""
