"""The cuda engine: Triton kernels on CuPy arrays. Importing this file alone loads neither.

Rules that every kernel keeps:

- A barrier separates a program's load and store of one address, since different threads may make
  them. Programs share an address only through atomics.
- Offsets into anything with a row for each sample or centre are 64-bit.
- Indices past the end are clamped to the last one, so that only stores need masks.
- Nothing is fused into a multiply-add but by `tl.fma`.
"""

MAX_ROWS = 2**31 - 2**12
"""Lists hold 32-bit row numbers."""

MAX_FEATURES = 2**18
"""Beyond this, float32 sums of squares have no useful error bound."""


class KernelError(RuntimeError):
    """A kernel did not compile, load, start or agree with the array engine."""
