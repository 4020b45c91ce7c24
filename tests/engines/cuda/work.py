"""What an assignment's last pass had to do, from the counts that its kernels leave behind."""

from typing import NamedTuple

from gpukmeans.engines.cuda import lists


class Work(NamedTuple):
    n_active: int | None
    """The (rows × group) tiles, or narrow rows, that bounds left. None if the pass used none."""
    n_doubtful: int
    """Rows that went to the second tier."""
    n_crowded: int
    """Rows that were measured exactly against every centre."""


def last_work(assignment):
    last = assignment.search.status.get()[lists.LAST.value :].tolist()
    return Work(
        last[lists.N_ACTIVE.value] if last[lists.REST.value] == 0 else None,
        last[lists.N_DOUBTFUL.value],
        last[lists.N_CROWDED.value],
    )
