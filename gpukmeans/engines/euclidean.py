"""The inertia of engines that measure rows themselves, here or in shards."""

from abc import abstractmethod
from fractions import Fraction

from gpukmeans.core.distances import summation_slack
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.totals import SMALLEST_TOTAL, SUM_SLACK, round_to_bits, sure_bits
from gpukmeans.core.types import Labels, Matrix


class EuclideanEngine(Engine):
    @abstractmethod
    def total_potential(self, centers: Matrix, labels: Labels) -> float:
        """With rows measured in any order of addition, and added up within `SUM_SLACK`."""

    @abstractmethod
    def exact_potential(self, centers: Matrix, labels: Labels, stop: int | None = None) -> Fraction:
        """The total of the rows before `stop`, by distances that are the same on every engine."""

    def inertia(self, centers: Matrix, labels: Labels) -> float:
        return self.as_inertia(self.total_potential(centers, labels), centers, labels)

    def as_inertia(
        self, potential: float, centers: Matrix, labels: Labels, slack: float = 0.0
    ) -> float:
        """Round away the bits in which engines differ. `slack` replaces that of dense rows."""
        usual = summation_slack(self.data.n_features) + SUM_SLACK
        n_bits = sure_bits(usual)
        error = potential * (slack or usual)
        found = round_to_bits(potential - error, n_bits)
        if found != round_to_bits(potential + error, n_bits) or 0 < potential < SMALLEST_TOTAL:
            found = round_to_bits(float(self.exact_potential(centers, labels)), n_bits)
        return found * self.inertia_scale
