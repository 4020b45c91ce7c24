"""A stand-in for `cupyx.scipy.sparse`, on the arrays of `strict_cupy`.

It offers only names and keywords that the installed one has, and only the types that every
supported version takes.
"""

import inspect
import sys
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import pytest
import scipy.sparse

from tests.support import strict_cupy

_NAME = "cupyx.scipy.sparse"
_DTYPES = [np.dtype(code) for code in "?fdFD"]


def _read(array):
    if not isinstance(array, strict_cupy.ndarray):
        raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
    return strict_cupy._unwrap(array)


class _Matrix:
    """Holds a SciPy matrix whose arrays lie in the pretended GPU's memory."""

    def __init__(self, arg1, shape=None):
        build = getattr(scipy.sparse, type(self).__name__)
        if scipy.sparse.issparse(arg1):
            self._host, given = build(arg1, copy=True), {}
        else:
            given = dict(zip(self._ARRAYS, arg1, strict=True))
            self._host = build(tuple(map(_read, arg1)), shape=shape)
            strict_cupy.machine.synchronisations += 1
        if self._host.dtype not in _DTYPES:
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self._keep_on_card(given)

    def _keep_on_card(self, given):
        for name in self._ARRAYS:
            values, array = getattr(self._host, name), given.get(name)
            if array is None or (array.dtype, array.shape) != (values.dtype, values.shape):
                array = strict_cupy.machine.adopt(values)
            setattr(self, name, array)
            setattr(self._host, name, _read(array))

    def _on_current_card(self):
        _read(self.data)
        return self._host

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    format = property(lambda self: self._host.format)

    def __len__(self):
        raise TypeError("sparse matrix length is ambiguous")

    def get(self):
        return self._host.copy()

    def copy(self):
        return type(self)(self._on_current_card())

    def tocsr(self):
        return self if self.format == "csr" else csr_matrix(self._on_current_card())


class coo_matrix(_Matrix):
    _ARRAYS = "data", "row", "col"


class csc_matrix(_Matrix):
    _ARRAYS = "data", "indices", "indptr"


class csr_matrix(_Matrix):
    _ARRAYS = "data", "indices", "indptr"

    @property
    def has_canonical_format(self):
        return self._on_current_card().has_canonical_format

    @has_canonical_format.setter
    def has_canonical_format(self, value):
        assert value == self._host.copy().has_canonical_format, "cuSPARSE would be misled"

    def sum_duplicates(self):
        self._on_current_card().sum_duplicates()
        self._keep_on_card({})

    def __matmul__(self, dense):
        """As in cuSPARSE, the result is in Fortran order, and its last bits are anyone's guess."""
        assert self.has_canonical_format, "CuPy would sort the matrix in place"
        matrix, values = self._on_current_card(), _read(dense)
        order = _shuffler.permutation(len(values))
        shuffled = matrix[:, order].sorted_indices() @ values[order]
        return strict_cupy.machine.adopt(np.asfortranarray(shuffled))


_shuffler = np.random.default_rng(0)


def _check_against(real):
    for kind in coo_matrix, csc_matrix, csr_matrix:
        original = getattr(real, kind.__name__)
        offered = {name for name in dir(kind) if not name.startswith("_")}
        assert offered <= set(dir(original)), offered - set(dir(original))
        constructors = (inspect.signature(base.__init__) for base in original.__mro__)
        assert ["self", "arg1", "shape"] in (list(found.parameters)[:3] for found in constructors)
    assert real.csr_matrix.has_canonical_format.fset
    assert real.csr_matrix.__matmul__
    assert real.issparse


@contextmanager
def installed():
    """Make `cupyx.scipy.sparse` the stand-in. Enter this before `strict_cupy` replaces CuPy."""
    _check_against(pytest.importorskip(_NAME))
    module = ModuleType(_NAME)
    module.coo_matrix, module.csc_matrix, module.csr_matrix = coo_matrix, csc_matrix, csr_matrix
    module.issparse = lambda value: isinstance(value, _Matrix)
    real, sys.modules[_NAME] = sys.modules[_NAME], module
    try:
        yield module
    finally:
        sys.modules[_NAME] = real
