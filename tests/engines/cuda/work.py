"""What an assignment's last pass had to do, from the counts that its kernels leave behind."""

from typing import NamedTuple

from gpukmeans.engines.cuda.kernels import passes


class Work(NamedTuple):
    n_active: int | None
    """The (rows × group) tiles, or narrow rows, that bounds left. None if the pass used none."""
    n_undecided: int
    """Rows that the screen left to the recheck."""
    n_crowded: int
    """Rows that were measured exactly against every centre."""


def last_work(assignment):
    last = assignment._search.state.status.get()[passes.LAST.value :].tolist()
    return Work(
        last[passes.N_ACTIVE.value] if last[passes.REST.value] == 0 else None,
        last[passes.N_UNDECIDED.value],
        last[passes.N_CROWDED.value],
    )
