"""Groups of nearby centres, for Yinyang bounds (Ding et al., 2015)."""

import math

import numpy as np

from gpukmeans.core.types import Indices, Matrix


def order_in_groups(centers: Matrix, group_size: int) -> Indices:
    """An order in which each `group_size` centres lie near each other. Affects speed only.

    The centres, which are on the host, are halved along their principal axis, again and again.
    """
    if len(centers) <= group_size:
        return np.arange(len(centers))
    offsets = centers - centers.mean(axis=0, dtype=np.float64)
    offsets = (offsets / (np.abs(offsets).max() or 1.0)).astype(np.float32)

    def arrange(members: Indices) -> list[Indices]:
        if len(members) <= group_size:
            return [members]
        points = offsets[members]
        points -= points.mean(axis=0)
        # Power iteration, without BLAS, whose threads would go on spinning beside ours.
        heights = points[:, 0] + points[:, -1]
        for _ in range(3):
            axis = np.einsum("i,ij->j", heights, points)
            heights = np.einsum("ij,j->i", points, axis / (np.abs(axis).max() or 1.0))
        members = members[np.argsort(heights)]
        split = math.ceil(len(members) // 2 / group_size) * group_size
        return arrange(members[:split]) + arrange(members[split:])

    return np.concatenate(arrange(np.arange(len(centers))))
