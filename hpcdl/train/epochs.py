"""How many steps each epoch has, when the batch and the rollouts may grow. Epochs count from 0 here."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcdl.spec.by_epoch import in_epoch
from hpcdl.spec.train import TrainSpec


class Phase(NamedTuple):
    """A run of epochs with one batch size and one length of rollout."""

    first_epoch: int
    first_step: int
    size: int
    """The global batch size."""
    steps: int
    """The steps of each epoch."""
    samples: int
    """The samples of each epoch."""
    rollout: int


class Epochs:
    """The phases of a training."""

    def __init__(self, spec: TrainSpec, samples: Mapping[int, int], batches_per_step: int = 1) -> None:
        """`samples` maps an epoch, counted from 1, to the number of samples that epochs have from then on."""
        self.phases: list[Phase] = []
        for epoch in sorted({*spec.batch_sizes, *spec.rollouts}):
            count, rollout = in_epoch(samples, epoch), in_epoch(spec.rollouts, epoch)
            size = min(in_epoch(spec.batch_sizes, epoch) * batches_per_step, count)
            first_step = self.steps_before(epoch - 1) if self.phases else 0
            self.phases.append(Phase(epoch - 1, first_step, size, -(-count // size), count, rollout))

    def phase(self, epoch: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.first_epoch <= epoch)

    def steps_before(self, epoch: int) -> int:
        phase = self.phase(epoch)
        return phase.first_step + (epoch - phase.first_epoch) * phase.steps
