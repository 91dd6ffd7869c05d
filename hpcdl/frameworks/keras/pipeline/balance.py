"""Chooses the cuts that make the slowest stage fastest, among those that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_AS_FAST = 1.01
"""Cuts within this factor of the best time count as equally fast, and that which needs least memory is taken."""
Measure = Callable[[int], np.ndarray]
"""Gives the cost of the stages that end before a call, as an array by the stage's number and its first call."""


@dataclass(frozen=True)
class Costs:
    """What one micro-batch costs.

    The first three are by call, and the last by place: before each call, and after all.
    """

    seconds: np.ndarray
    state_bytes: np.ndarray
    """The bytes of the weights, their gradients and the optimizer's variables."""
    activation_bytes: np.ndarray
    cut_seconds: np.ndarray
    """The time to send what crosses a cut. It is infinite where the model cannot be cut."""


class Balancer:
    """Finds the best cuts by dynamic programming."""

    def __init__(self, costs: Costs, stages: int, microbatches: int) -> None:
        self._stages, self._calls, self._cut_seconds = stages, len(costs.seconds), costs.cut_seconds
        sums = (np.cumsum([0, *values]) for values in (costs.seconds, costs.state_bytes, costs.activation_bytes))
        self._seconds_before, self._state_before, self._activations_before = sums
        self._in_flight = np.minimum(stages - np.arange(stages), microbatches)[:, None]

    def cuts(self, memory: float) -> list[int]:
        """The fastest cuts that keep each stage within `memory`, or else those that need the least."""
        fastest, _ = self._least_largest(self._seconds, self._bytes, memory)
        if np.isinf(fastest):
            return self._least_largest(self._bytes, self._seconds, np.finfo(float).max)[1]
        return self._least_largest(self._bytes, self._seconds, fastest * _AS_FAST)[1]

    def stages(self, cuts: list[int]) -> list[tuple[float, float]]:
        """The seconds and the bytes of each stage under these cuts."""
        spans = enumerate(pairwise([0, *cuts, self._calls]))
        return [(self._seconds(stop)[0, start], self._bytes(stop)[stage, start]) for stage, (start, stop) in spans]

    def _seconds(self, stop: int) -> np.ndarray:
        work = self._seconds_before[stop] - self._seconds_before[:stop]
        return (work + self._cut_seconds[:stop] + self._cut_seconds[stop])[None]

    def _bytes(self, stop: int) -> np.ndarray:
        activations = self._activations_before[stop] - self._activations_before[:stop]
        return self._state_before[stop] - self._state_before[:stop] + self._in_flight * activations

    def _least_largest(self, measure: Measure, other: Measure, limit: float) -> tuple[float, list[int]]:
        """The cuts whose largest `measure` is least, of those whose `other` is within the limit in every stage."""
        best = np.full((self._stages + 1, self._calls + 1), np.inf)
        best[0, 0] = 0
        starts = np.zeros(best.shape, int)
        for stop in range(1, self._calls + 1):
            largest = np.where(other(stop) <= limit, np.maximum(best[:-1, :stop], measure(stop)), np.inf)
            starts[1:, stop], best[1:, stop] = largest.argmin(axis=1), largest.min(axis=1)
        cuts = [self._calls]
        for stage in range(self._stages, 1, -1):
            cuts.insert(0, int(starts[stage, cuts[0]]))
        return best[-1, -1], cuts[:-1]
