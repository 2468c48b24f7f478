"""Numba kernels that compute graph and barcode features on one CPU core."""
