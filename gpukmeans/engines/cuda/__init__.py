"""The cuda engine: Triton kernels on CuPy arrays. Importing this file alone loads neither.

A pass *screens* the rows in low precision, and keeps each label that an error bound proves. The
*undecided* rest is *rechecked* exactly. `search` lists a pass's kernels, and is the place to start.
"""

MAX_ROWS = 2**31 - 2**12  # lists hold 32-bit row numbers
MAX_FEATURES = 2**18  # beyond this, float32 sums of squares have no useful error bound


class KernelError(RuntimeError):
    """A kernel did not compile, load, start or agree with the array engine."""
