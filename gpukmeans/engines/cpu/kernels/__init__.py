"""The cpu engine's Numba kernels, and the arrays that they work on."""
