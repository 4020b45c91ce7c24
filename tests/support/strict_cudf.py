"""A stand-in for cuDF 26.10, on pandas. What isn't written here behaves as in pandas.

As in cuDF, nothing converts to NumPy implicitly or can be iterated, any column may hold nulls, and
`to_cupy` gives a frame in Fortran order. It takes only what every release of cuDF converts.
"""

import sys
from types import ModuleType

import numpy as np
import pandas as pd


def _wrap(value):
    kind = {pd.DataFrame: DataFrame, pd.Series: Series}.get(type(value))
    return value if kind is None else kind(value)


def _unwrap(value):
    return value._host if isinstance(value, _Frame) else value


class _Frame:
    def __init__(self, host):
        self._host = host

    def __getattr__(self, name):
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        member = getattr(self._host, name)
        if name in ("iloc", "loc"):
            return _Frame(member)
        if callable(member):
            return lambda *args, **kwargs: _wrap(member(*map(_unwrap, args), **kwargs))
        return member

    def __getitem__(self, key):
        return _wrap(self._host[key])

    def __len__(self):
        return len(self._host)

    def __or__(self, other):
        return _wrap(self._host | other._host)

    def __ne__(self, other):
        return _wrap(self._host != _unwrap(other))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    def __iter__(self):
        raise TypeError("Series object is not iterable")

    def to_pandas(self):
        return self._host.copy()

    def to_numpy(self, *args, **kwargs):
        return self._host.to_numpy(*args, **kwargs)

    def to_cupy(self):
        dtypes = set(pd.DataFrame(self._host).dtypes)
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            raise NotImplementedError(f"{dtypes} cannot be exposed as an array")
        columns = np.ascontiguousarray(self._host.to_numpy().T)
        arriving = sys.modules["cupy"].empty(columns.shape, columns.dtype)
        arriving.set(columns)  # the strict CuPy has rubbish here until the host waits
        return arriving.T


class CategoricalDtype(pd.CategoricalDtype):
    __hash__ = None


class DataFrame(_Frame):
    @property
    def dtypes(self):
        def as_in_cudf(dtype):
            return CategoricalDtype(dtype.categories) if dtype == "category" else dtype

        return pd.Series(map(as_in_cudf, self._host.dtypes), self._host.columns, object)


class Series(_Frame):
    has_nulls = property(lambda self: self._host.hasnans)


module = ModuleType("cudf")
module.__version__, module.DataFrame, module.Series = "26.10.0", DataFrame, Series
module.from_pandas = _wrap
