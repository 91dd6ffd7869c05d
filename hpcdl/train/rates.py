"""The factors by which `lr_scaling` and `lr_decay` change a learning rate."""

import math
from collections.abc import Mapping
from itertools import pairwise

from hpcdl.spec.large_batches import RateScaling
from hpcdl.spec.train import GRADIENT_STRATEGIES, TrainSpec
from hpcdl.train.epochs import Epochs, Phase

DECAYS = {"cosine": lambda done: (1 + math.cos(math.pi * done)) / 2, "linear": lambda done: 1 - done}
"""For each rule of `lr_decay`: the share of the rate that is left when a share of the epochs is done."""


class UpdateCount:
    """Turns an optimizer's count of updates into epochs and samples, and so into the factors of `lr_scaling`."""

    def __init__(self, spec: TrainSpec, samples: Mapping[int, int], groups: int) -> None:
        """`samples` are as `Epochs` takes them."""
        on_servers, lockstep = spec.strategy in GRADIENT_STRATEGIES, spec.max_lead == 0
        # While one optimizer takes a step, the groups get through this many batches.
        self.epochs = Epochs(spec, samples, 1 if on_servers and not lockstep else groups)
        self._first_batch = Epochs(spec, samples, groups if on_servers and lockstep else 1).phase(0).size

    def full_factor(self, scaling: RateScaling, accumulated: int = 1) -> float:
        """The rate's factor after the warm-up.

        It is fixed by the first batch size: to follow a growing batch would undo the decay that growing stands for.
        """
        ratio = self._first_batch * accumulated / scaling.base_batch
        return ratio if scaling.rule == "linear" else math.sqrt(ratio)

    def factor(self, scaling: RateScaling, update: int) -> float:
        """The rate's factor in the update with this number, from 0."""
        phase, epochs, samples = self._progress(update)
        done = phase.first_epoch + epochs + samples / phase.samples
        warm = min(done / scaling.warmup_epochs, 1) if scaling.warmup_epochs else 1
        return 1 + (self.full_factor(scaling) - 1) * warm

    def schedule_steps(self, scaling: RateScaling | None, update: int) -> int:
        """The steps that the model's own schedule has taken before this update."""
        if not scaling or scaling.schedule_in == "updates":
            return update
        phase, epochs, samples = self._progress(update)
        before = self.base_batches_before(phase, scaling) + epochs * -(-phase.samples // scaling.base_batch)
        return before + samples // scaling.base_batch

    def base_batches_before(self, phase: Phase, scaling: RateScaling) -> int:
        """The steps that the epochs before a phase would have taken with the base batch."""
        return sum(
            (following.first_epoch - each.first_epoch) * -(-each.samples // scaling.base_batch)
            for each, following in pairwise(self.epochs.phases)
            if each.first_epoch < phase.first_epoch
        )

    def _progress(self, update: int) -> tuple[Phase, int, int]:
        """An update's phase, the whole epochs of that before it, and the samples of its own epoch."""
        phase = next(phase for phase in reversed(self.epochs.phases) if phase.first_step <= update)
        epochs, steps = divmod(update - phase.first_step, phase.steps)
        return phase, epochs, steps * phase.size


def momentum_groups(spec: TrainSpec, groups: int) -> int:
    """The number of groups that push in turn, if the servers are to correct the momentum for them, or else 1."""
    return groups if spec.strategy == "hybrid" and spec.max_lead != 0 else 1


def corrected_momentum(momentum: float, groups: int) -> float:
    """Asynchrony among G groups acts like a momentum of 1 - 1/G (Mitliagkas et al. 2016)."""
    return max(0.0, momentum - (1 - 1 / groups))
