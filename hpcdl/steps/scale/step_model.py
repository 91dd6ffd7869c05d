"""The time of a training step on any number of nodes, fitted to timings on a few.

A step is computing, plus waiting for the slowest node, plus the sum of the gradients as far as computing does not hide
it; or the time to load a batch, if that is longer. docs/reference/sizing.md has the formulas.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from hpcdl.train.sizing.records import Measurement, Seconds

_RUN_TO_RUN = 0.03
"""The least relative error of a timing. The steps of one short run vary less than two runs do."""
_SMALL_SUMS_IN_A_STEP = 3
"""The two halves of the gradients' sum, and that of the loss: each pays the network's latency at least once."""


@dataclass(frozen=True)
class Timings:
    """All measurements of a `scale` step."""

    sync: Mapping[int, Measurement]
    """By the number of nodes, which includes 1."""
    hybrid: Measurement | None
    """On the most nodes, each of which was a group."""

    @property
    def most_nodes(self) -> int:
        return max(self.sync)


@dataclass(frozen=True)
class AllReduceTime:
    """Seconds to sum the gradients over n nodes."""

    transfer: float
    """Of one copy of the gradients over a node's link. A sum moves 2(n - 1)/n copies."""
    per_doubling: float
    uneven: float
    """More where n is no power of two: MPI then sends whole copies to and from the nodes that are left over."""

    def __call__(self, nodes: int) -> float:
        return self.transfer * _copies(nodes) + self.per_doubling * math.log2(nodes) + self.uneven * _is_uneven(nodes)

    @classmethod
    def fit(cls, seconds: Mapping[int, float], latency: float, rng: np.random.Generator | None) -> "AllReduceTime":
        """Fits the terms to `seconds` by nodes, with `per_doubling` at least `latency`. `rng` draws what is open."""
        counts = [nodes for nodes in seconds if not _is_uneven(nodes)] or list(seconds)
        latency = min(latency, *(max(seconds[nodes], 0) / math.log2(nodes) for nodes in counts))
        terms = np.array([[_copies(nodes), math.log2(nodes)] for nodes in counts])
        rest = np.maximum([seconds[nodes] for nodes in counts] - latency * terms[:, 1], 0)
        alone = [np.where(np.arange(2) == term, rest @ terms / np.square(terms).sum(axis=0), 0) for term in range(2)]
        if len(counts) == 1:
            # One count cannot tell a ring, whose time levels off, from a tree, whose time grows with each doubling.
            # The best guess lies midway, unless an uneven count above it was too quick for a tree.
            ring, tree = (cls(float(own[0]), float(own[1]) + latency, 0.0) for own in alone)
            limits = [(seconds[n] - ring(n)) / (tree(n) - ring(n)) for n in seconds if tree(n) > ring(n) + 1e-12]
            part = max(min([1.0, *limits]), 0) * (rng.uniform() if rng else 0.5)
            factors = (1 - part) * alone[0] + part * alone[1]
        else:
            choices = [both for both in (np.linalg.lstsq(terms, rest, rcond=None)[0], *alone) if both.min() >= 0]
            factors = min(choices, key=lambda both: float(np.square(terms @ both - rest).sum()))
        even = cls(float(factors[0]), float(factors[1]) + latency, 0.0)
        if excess := [seconds[nodes] - even(nodes) for nodes in seconds if nodes not in counts]:
            return cls(even.transfer, even.per_doubling, max(fmean(excess), 0))
        is_unmeasured = not _is_uneven(counts[0])
        return cls(even.transfer, even.per_doubling, rng.uniform(0, 2) * even.transfer if rng and is_unmeasured else 0)


class StepModel:
    """The seconds of a step and of its parts. `share` is the number of samples that each rank has in a step."""

    def __init__(self, timings: Timings, rng: np.random.Generator | None = None) -> None:
        """With `rng`, the model is one random draw of those that fit the timings within their errors."""

        def read(seconds: Seconds) -> float:
            error = math.hypot(seconds.standard_error / (seconds.mean or 1), _RUN_TO_RUN)
            return seconds.mean * (math.exp(rng.normal(0, error)) if rng else 1)

        one, self._timings = timings.sync[1].timings, timings
        self.full_share, self._least_share = one[0].share, one[-1].share
        self.compute = _by_share({timing.share: read(timing.busy) for timing in one})
        self.validation = _by_share({timing.share: timing.validation for timing in one})
        self._deviation = _by_share({timing.share: timing.busy.deviation for timing in one})
        self._loading = {
            nodes: _by_share({timing.share: read(timing.loading) for timing in measurement.timings})
            for nodes, measurement in timings.sync.items()
        }
        # What is left of a step: taking a batch from the loader, and the time that the two take from each other.
        self._fetching = _by_share({t.share: max(t.step.mean - max(t.busy.mean, t.loading.mean), 0) for t in one})

        def beyond_computing(nodes: int, place: int) -> float:
            timing = timings.sync[nodes].timings[place]
            return read(timing.busy) - self.compute(timing.share) - self.waiting(nodes, timing.share)

        # With the fewest samples there is next to no computing that could hide the sum.
        bare = {nodes: beyond_computing(nodes, -1) for nodes in timings.sync if nodes > 1}
        latency = min(timings.sync[nodes].latency / math.log2(nodes) for nodes in bare) * _SMALL_SUMS_IN_A_STEP
        self.all_reduce = AllReduceTime.fit(bare, latency, rng)
        nodes = max(bare, key=lambda count: (not _is_uneven(count), count))
        self.overlap = self.all_reduce(nodes) - beyond_computing(nodes, 0) if len(one) > 1 else 0.0
        """Seconds of the sum that the computing of a full share hides. Negative if computing is slower beside it."""
        hybrid = timings.hybrid
        self.exchange = max(read(hybrid.timings[0].busy) - self.compute(self.full_share), 0) if hybrid else None
        """Seconds that the exchange with the parameter servers added to a step."""

    def loading(self, nodes: int, share: int) -> float:
        """The loading time of the next timed count, or else of the largest: many readers may slow each other."""
        timed = min((count for count in self._loading if count >= nodes), default=self._timings.most_nodes)
        return self._loading[timed](share)

    def waiting(self, nodes: int, share: int) -> float:
        """The wait for the slowest node: the expected maximum of so many normal variables, by Blom's formula."""
        return self._deviation(share) * NormalDist().inv_cdf((nodes - 0.375) / (nodes + 0.25))

    def communication(self, nodes: int, share: int) -> float:
        """The part of the gradients' sum that computing does not hide."""
        fullness = (share - self._least_share) / max(self.full_share - self._least_share, 1)
        return max(self.all_reduce(nodes) - self.overlap * fullness, 0) if nodes > 1 else 0.0

    def step(self, nodes: int, share: int, groups: int | None = None) -> float:
        """A whole step under `sync`, or with `groups` that of one group under `hybrid`."""
        size = nodes // (groups or 1)
        busy = self.compute(share) + self.waiting(size, share) + self.communication(size, share)
        if groups:
            busy += self._exchange(groups, size) + self.all_reduce(size)  # the leader's broadcast moves as much
        return max(busy, self.loading(nodes, share)) + self._fetching(share)

    def _exchange(self, groups: int, size: int) -> float:
        """A group of one node has one of the servers on that node. A larger group's is on another than the leader's."""

        def over_network(groups: int, size: int) -> float:
            return (groups - 1) / groups if size == 1 else 1.0

        assert self.exchange is not None
        return self.exchange * over_network(groups, size) / over_network(self._timings.most_nodes, 1)


def _copies(nodes: int) -> float:
    return 2 * (nodes - 1) / nodes


def _is_uneven(nodes: int) -> bool:
    return nodes.bit_count() > 1


def _by_share(seconds: Mapping[int, float]) -> Callable[[int], float]:
    """Straight lines between the shares that were timed."""
    shares = sorted(seconds)
    values = [seconds[share] for share in shares]
    return lambda share: float(np.interp(share, shares, values))
