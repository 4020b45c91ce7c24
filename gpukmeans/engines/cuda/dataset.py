"""The rows on their GPU, with what every launch over them needs."""

from functools import cached_property
from typing import Any

import numpy as np

from gpukmeans.core.arrays import ScaledRows, module_of
from gpukmeans.core.dataset import LocalDataset
from gpukmeans.core.types import Array, Indices, Matrix
from gpukmeans.engines.cuda.compiler import Gpu
from gpukmeans.engines.cuda.kernels import measures, narrow
from gpukmeans.engines.cuda.kernels.rows import Rows
from gpukmeans.engines.cuda.launcher import ALIGNMENT, Launch, Multiple, describe_gpu, later


class CudaDataset(LocalDataset):
    rows: Array | ScaledRows

    @cached_property
    def view(self) -> Rows:
        return describe_rows(self.rows)

    @cached_property
    def gpu(self) -> Gpu:
        return describe_gpu(self.view.start.device.id)

    @property
    def is_narrow(self) -> bool:
        return self.n_features <= narrow.POINT_WIDTH.value

    def tile(self, n_values: int) -> dict[str, int]:
        """The shape of a tile of `n_values`, for kernels that walk along rows."""
        columns = 4 if self.is_narrow else 32
        return {"ROWS": n_values // columns, "COLUMNS": columns}

    def bind(self, kernel: Any, n_programs: int, arguments: tuple, **keywords: Any) -> Launch:
        return Launch(kernel, self.gpu, n_programs, *arguments, **keywords)

    @cached_property
    def copy_rows(self) -> Launch:
        """Takes indices and the array to copy those rows to, with a program for each."""
        arguments = later(np.int64), later(self.dtype), self.view
        return self.bind(measures.copy_rows, 1, arguments, COLUMNS=128)

    def take(self, indices: Indices) -> Matrix:
        """With the seeder's kernel, which spares compiling CuPy's."""
        taken = self.xp.empty((len(indices), self.n_features), self.dtype)
        if count := len(indices):
            self.copy_rows(self.xp.ascontiguousarray(indices, np.int64), taken, n_programs=count)
        return taken


def describe_rows(array: Any) -> Rows:
    if isinstance(array, ScaledRows):
        scales = module_of(array).ascontiguousarray(array.scales)
        return describe_rows(array.stored)._replace(scales=(scales,))
    n_rows, n_features = array.shape
    # A 64-bit product of two 32-bit factors is one instruction.
    strides = [stride // array.itemsize for stride in array.strides]
    row_stride, column_stride = (np.int32(n) if abs(n) < 2**31 else np.int64(n) for n in strides)
    if column_stride != 1:
        return Rows(array, n_rows, n_features, (row_stride, column_stride))
    vector = ALIGNMENT // array.itemsize
    if array.data.ptr % ALIGNMENT or row_stride % vector or n_features % vector:
        return Rows(array, n_rows, n_features, (row_stride,))
    return Rows(array, n_rows, Multiple(n_features, vector), (Multiple(row_stride, vector),))


def is_aligned(rows: Rows) -> bool:
    """Whether rows load as vectors. Otherwise each value takes registers for its own address."""
    return isinstance(rows.n_features, Multiple)
