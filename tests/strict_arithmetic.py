"""Where the arithmetic of `strict_cupy` departs from NumPy's, as a card's does."""

import numpy as np


class Arithmetic:
    def apply(self, name, function, args, kwargs):
        with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
            return function(*args, **kwargs)
