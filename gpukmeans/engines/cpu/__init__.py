"""The cpu engine: Numba vector kernels on all cores."""
