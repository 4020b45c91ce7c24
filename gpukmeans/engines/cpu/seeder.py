"""The state of one k-means++ seeding, and the calls of its kernels."""

import numpy as np

from gpukmeans.core.totals import running_totals
from gpukmeans.core.types import Floats, Indices, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cpu.dataset import CpuDataset
from gpukmeans.engines.cpu.kernels import layout, seeds
from gpukmeans.engines.cpu.kernels.centers import Panels, allocate_panels
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.cpu.quantized import QuantizedRows, bits_for
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.seeder import StepwiseSeeder


class CpuSeeder(StepwiseSeeder):
    """`squares` are the distances to the nearest seeds, padded with zeros to whole blocks."""

    _running: Floats
    """Of the blocks' potentials."""

    def __init__(self, engine: LocalEngine, data: CpuDataset, squares: Floats) -> None:
        super().__init__(engine)
        self._data, self._squares = data, squares

    def total(self) -> float:
        return float(self._running[-1])

    def draw(self, shares: Floats) -> Indices:
        data, drawn = self._data, np.empty(len(shares), np.int64)
        seeds.draw_rows(
            data.layout, self._squares, data.weights_or_none, self._running, shares, drawn
        )
        return drawn


class QuantizedSeeder(CpuSeeder):
    def __init__(self, engine: LocalEngine, rows: QuantizedRows, squares: Floats) -> None:
        super().__init__(engine, rows.data, squares)
        self._state = seeds.allocate_seeding(rows.data.layout, squares, rows.data.weights_or_none)
        self._rows = rows
        self._candidates: Panels | None = None
        self._keep(seeds.NO_CHOICE)

    def _keep(self, choice: int) -> None:
        self._data.run(seeds.take_seed, 1, self._rows.codes.quantizer, choice, self._state)
        self._running = running_totals(self._state.potentials)

    def _screen(self, candidates: Matrix) -> Floats:
        rows, data, panels = self._rows, self._data, self._candidates
        if panels is None or len(panels.labels) != len(candidates):
            labels = np.arange(len(candidates))
            panels = allocate_panels(labels, bits_for(PANEL), data.layout, is_fine=False)
            openings = zeros((len(panels.words), len(self._state.squares)), np.uint16)
            self._candidates, self._state = panels, self._state._replace(openings=openings)
        rows.update_panels(panels, layout.locate(candidates))
        bounds = np.empty((len(panels.words), data.n_blocks, PANEL))
        for panel, block_bounds in enumerate(bounds):
            arguments = rows.codes, panels, panel, self._state, block_bounds
            data.run(seeds.screen_candidates, 4 + rows.n_words, *arguments)
            rows.note_filled()
        return np.add.reduce(bounds, 1).reshape(-1)[: len(candidates)]

    def _measure(self, choice: int) -> float:
        assert self._candidates is not None
        data, gains = self._data, np.empty(self._data.n_blocks)
        arguments = self._candidates.points[choice], choice, self._state, gains
        data.run(seeds.measure_candidate, 1 + data.n_features / 32, *arguments)
        return float(np.add.reduce(gains))
