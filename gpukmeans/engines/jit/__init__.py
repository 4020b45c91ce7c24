"""Numba support: the compiler and its cache, vector types, and a thread pool for kernels."""
