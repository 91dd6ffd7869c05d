"""The keys of `train` that make a large batch work: a growing size, rate scaling and LARC."""

from typing import Annotated, Literal

from pydantic import Field

from hpcdl.spec.base import Count, Model
from hpcdl.spec.by_epoch import by_epoch

BatchSize = Annotated[int | dict[int, int], *by_epoch("size", "{1: 32, 5: 128}")]


class RateScaling(Model):
    rule: Literal["linear", "sqrt"] = "linear"
    """How the rate follows the batch. With k = batch size / `base_batch`, `linear` multiplies it by k, which suits SGD.
    `sqrt` multiplies it by √k, which suits Adam and RMSprop."""
    base_batch: Count
    """The batch size at which the model's own learning rate was tuned."""
    warmup_epochs: float = Field(default=0, ge=0, allow_inf_nan=False)
    """The epochs over which the rate moves linearly from the model's own to the scaled one. It may be a fraction."""
    schedule_in: Literal["updates", "base_batches"] = "updates"
    """What counts as a step of the model's own learning-rate schedule: each of the `updates`, or each of the
    `base_batches` that a run at `base_batch` would have made. With the latter, a schedule that was tuned at
    `base_batch` spans the same epochs."""


class Larc(Model):
    trust_coefficient: float = Field(default=0.002, gt=0, allow_inf_nan=False)
    """The longest step of a weight tensor under plain SGD, as a share of the tensor's norm."""
    clip: bool = True
    """`true` only shortens steps that are too long. `false` rescales every gradient by its trust ratio, as LARS
    does."""
    epsilon: float = Field(default=0, ge=0, allow_inf_nan=False)
    """A number that is added to the gradient's norm in the trust ratio."""
