"""The Triton kernels. A pass labels by `narrow`, or by `yinyang` and `screen`; then come `recheck`
and `update`. `scoring` derives the error bound. Every kernel keeps these rules:

- A barrier separates a program's load and store of one address, since different threads may make
  them. Programs share an address only through atomics.
- Offsets into anything with a row for each sample or centre are 64-bit.
- Indices past the end are clamped to the last one, so that only stores need masks.
- Nothing is fused into a multiply-add but by `tl.fma`.
- Constants are imported by name: Triton's cache would miss a change to `module.CONSTANT`.
"""

from typing import TypeAlias

import triton.language as tl

# To Triton these are all the same. A scalar may also stand for a block, to which it broadcasts.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
