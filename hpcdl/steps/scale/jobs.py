"""Predicts the walltime and node-hours of a whole training for each number of nodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcdl.spec.scale import ScaleSpec
from hpcdl.steps.scale.step_model import StepModel, Timings
from hpcdl.train.sizing.records import INTERVAL_IN_ERRORS

_DRAWS = 200
_SPARED_EPOCH = 0.1
"""Less than this part of an epoch is not worth a whole one more."""
_DEFAULT_GROUPS = 8
_MOST_GROUPS = 32
"""Up to here each group has a server of its own, as it had in the timing."""


class Interval(NamedTuple):
    """A predicted value, with the ends of its 90% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class JobLayout:
    """How a job divides its batch."""

    nodes: int
    batch: int
    """The samples of a step, on all nodes together."""
    share: int
    """The most samples that a rank has in a step."""
    groups: int | None = None
    """None under `sync`."""


@dataclass(frozen=True)
class PredictedJob:
    """The settings of a training on one number of nodes, and what it will take."""

    layout: JobLayout
    batch_size: int
    """As `train` takes it: under `hybrid`, of one group."""
    epochs: int
    step_seconds: Interval
    efficiency: Interval
    """The samples that a node trains on in a second, over those of one node alone."""
    walltime_seconds: Interval
    node_hours: Interval
    cost: Interval
    """Its node-hours over those of one node alone."""


class JobPredictor:
    """Chooses the batch and the epochs for each number of nodes, and predicts that training from the timings."""

    def __init__(self, spec: ScaleSpec, timings: Timings, ranks_per_node: int, staging_seconds: float) -> None:
        self._spec, self._ranks_per_node, self._one = spec, ranks_per_node, timings.sync[1]
        self._start = staging_seconds + max(one.start_seconds for one in timings.sync.values())
        self.model, rng = StepModel(timings), np.random.default_rng(0)
        self._models = [self.model, *(StepModel(timings, rng) for _ in range(_DRAWS))]
        self._known_steps: dict[JobLayout, np.ndarray] = {}
        self._first_batch = spec.train.batch_sizes[1]
        self._alone = JobLayout(1, self._first_batch, self.model.full_share)
        # Groups that outnumber the servers queue up at them. The timings show that only for as many as were timed.
        unqueued = max(self._one.most_servers or _MOST_GROUPS, timings.most_nodes)
        self._most_groups = min(spec.train.groups or _DEFAULT_GROUPS, _MOST_GROUPS, unqueued)
        noise = self._one.noise
        self.noise_scale = noise.estimate if noise else 0.0
        """Without a measurement it is 0, which takes a larger batch to be of no use."""
        self._noise_scales = np.full(_DRAWS + 1, self.noise_scale)
        if noise:
            normal = rng.normal(size=_DRAWS) / INTERVAL_IN_ERRORS
            self._noise_scales[1:] *= (
                np.where(normal > 0, noise.high / noise.estimate, noise.estimate / noise.low) ** normal
            )

    @property
    def largest_useful_batch(self) -> int:
        return int(max(self._first_batch, min(self.noise_scale, self._largest_batch)))

    @property
    def node_counts(self) -> list[int]:
        """The timed counts, the powers of two and `up_to`, as far as each rank can have a sample."""
        up_to = self._spec.up_to
        counts = sorted({*self._spec.nodes, *(2**power for power in range(up_to.bit_length())), up_to})
        return [nodes for nodes in counts if nodes * self._ranks_per_node <= self._largest_batch]

    def jobs(self, *, hybrid: bool) -> Iterator[PredictedJob]:
        for nodes in self.node_counts:
            groups = max(count for count in range(1, self._most_groups + 1) if nodes % count == 0)
            if not hybrid or groups > 1:
                yield self._predict(self._layout(nodes, groups if hybrid else None))

    def full_step_seconds(self, nodes: int) -> Interval:
        """A step under `sync` if each rank keeps the samples that it has on one node."""
        share = self.model.full_share
        return _interval(self._steps(JobLayout(nodes, nodes * self._ranks_per_node * share, share)))

    @property
    def _largest_batch(self) -> int:
        return max(
            min(self._spec.max_batch_size or self._one.train_samples, self._one.train_samples), self._first_batch
        )

    def _layout(self, nodes: int, groups: int | None) -> JobLayout:
        """The batch grows with the nodes until that stops paying. From there on the nodes share it."""
        ranks, useful = nodes * self._ranks_per_node, self.largest_useful_batch
        share = min(round(useful / ranks), self.model.full_share, self._largest_batch // ranks)
        grown = ranks * share if nodes > 1 and useful > self._first_batch else 0
        batch = max(grown, self._first_batch, ranks)
        batch -= batch % (groups or 1)
        return JobLayout(nodes, batch, math.ceil(batch / ranks), groups)

    def _epochs(self, layout: JobLayout) -> np.ndarray:
        """The epochs to reach the loss of the user's batch. The samples needed grow as noise scale + batch size."""
        growth = (self._noise_scales + layout.batch) / (self._noise_scales + self._first_batch)
        # The noise scale was smaller in the updates before its measurement, so a larger batch may save none of them.
        early = self._one.noise.after_steps if self._one.noise else 0
        fewest = max(self._spec.train.epochs, math.ceil(early / math.ceil(self._one.train_samples / layout.batch)))
        return np.maximum(np.ceil(self._spec.train.epochs * growth - _SPARED_EPOCH), fewest)

    def _steps(self, layout: JobLayout) -> np.ndarray:
        """A step's seconds. Like the other arrays, it has the best fit's value, and then one for each random draw."""
        if layout not in self._known_steps:
            steps = [model.step(layout.nodes, layout.share, layout.groups) for model in self._models]
            self._known_steps[layout] = np.array(steps)
        return self._known_steps[layout]

    def _walltimes(self, layout: JobLayout) -> np.ndarray:
        batch = layout.batch
        training = math.ceil(self._one.train_samples / batch) * self._steps(layout)
        validation = math.ceil(self._one.validation_samples / batch) * self.model.validation(layout.share)
        return self._start + self._epochs(layout) * (training + validation)

    def _predict(self, layout: JobLayout) -> PredictedJob:
        steps, walltimes = self._steps(layout), self._walltimes(layout)
        return PredictedJob(
            layout,
            batch_size=layout.batch // (layout.groups or 1),
            epochs=int(self._epochs(layout)[0]),
            step_seconds=_interval(steps),
            efficiency=_interval(layout.batch / layout.nodes / steps / (self._first_batch / self._steps(self._alone))),
            walltime_seconds=_interval(walltimes),
            node_hours=_interval(layout.nodes * walltimes / 3600),
            cost=_interval(layout.nodes * walltimes / self._walltimes(self._alone)),
        )


def _interval(values: np.ndarray) -> Interval:
    best, (low, high) = float(values[0]), np.quantile(values[1:], [0.05, 0.95])
    return Interval(best, min(float(low), best), max(float(high), best))
