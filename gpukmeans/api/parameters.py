"""Checks of scalar parameters, with messages in scikit-learn's form."""

import re
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from gpukmeans.core.messages import quoted
from gpukmeans.placement.job import Job

MAX_CLUSTERS = 2**22
"""Twice this is exact in float32, which the array engine's argmin relies on."""

_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?")

RandomStateLike = int | np.random.RandomState | np.random.Generator | None


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise ValueError(
        f"The {name!r} parameter must be {expected}. Got {quoted(value, 200)} instead."
    )


def check_integer(name: str, value: object, lowest: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < lowest:
        refuse(name, f"an integer of at least {lowest}", value)
    return int(value)


def check_non_negative(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        refuse(name, "a finite number of at least 0", value)
    return float(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(name, "True or False", value)
    return bool(value)


def check_verbose(value: object) -> bool:
    return bool(value if isinstance(value, np.bool_) else check_integer("verbose", value, lowest=0))


def check_option(name: str, value: object, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        refuse(name, "one of " + ", ".join(map(repr, options)), value)
    return str(value)


def checked(job: Job) -> Job:
    """The job, if the parameters that place it are valid."""
    if not isinstance(job.device, str) or not _DEVICE.fullmatch(job.device):
        refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", job.device)
    check_option("engine", job.engine, ("auto", "array", "compiled"))
    check_option("metric", job.metric, ("euclidean", "cosine"))
    return job


def check_n_clusters(value: object, n_rows: int) -> int:
    n_clusters = check_integer("n_clusters", value)
    if n_clusters > n_rows:
        raise ValueError(f"n_samples={n_rows} should be >= n_clusters={n_clusters}.")
    if n_clusters > MAX_CLUSTERS:
        refuse("n_clusters", f"at most {MAX_CLUSTERS:,}", value)
    return n_clusters


class _Blank(ISeedSequence):
    """`RandomState(seed)` first gathers entropy that it then overwrites, which takes as long as a
    sixth of a small fit."""

    def generate_state(self, n_words: int, dtype: Any = None) -> Any:
        return [0] * n_words


def make_rng(random_state: object) -> np.random.RandomState:
    """A `RandomState`, as a callable `init` expects. `None` leaves NumPy's global one alone."""
    if isinstance(random_state, np.random.RandomState):
        return random_state
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    if random_state is None:
        return np.random.RandomState(np.random.PCG64())
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
        rng = np.random.RandomState(np.random.MT19937(_Blank()))  # type: ignore[arg-type]
        rng.seed(int(random_state))
        return rng
    refuse(
        "random_state", "an integer in [0, 2**32), a RandomState, a Generator or None", random_state
    )
