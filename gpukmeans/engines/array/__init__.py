"""The array engine: the reference, written once for NumPy and CuPy."""
