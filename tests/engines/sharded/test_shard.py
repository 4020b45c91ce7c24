import numpy as np

from gpukmeans.core.arrays import ScaledRows
from gpukmeans.core.transfer import to_current_gpu
from gpukmeans.engines.sharded.shard import Shard


def test_dask_cuda_can_tell_where_a_shard_lies(cupy):
    for rows in np.eye(3), ScaledRows(np.eye(3), np.ones(3)):
        assert not hasattr(Shard(rows, None), "__cuda_array_interface__")
        assert hasattr(Shard(to_current_gpu(rows), None), "__cuda_array_interface__")
