"""Cpu engines that keep to one tile, whichever would be quicker."""

from unittest import mock

from gpukmeans.engines.cpu import direct
from gpukmeans.engines.cpu.engine import CpuEngine


def _engine_type(is_direct):
    choices = "is_quicker_once", "is_quicker_in_a_loop", "is_quicker_to_seed"
    forced = mock.patch.multiple(direct, **dict.fromkeys(choices, lambda *_: is_direct))

    class OneTileEngine(CpuEngine):
        nearest, label = forced(CpuEngine.nearest), forced(CpuEngine.label)
        assignment, seeder_at = forced(CpuEngine.assignment), forced(CpuEngine.seeder_at)

    return OneTileEngine


DirectEngine, QuantizedEngine = _engine_type(True), _engine_type(False)
