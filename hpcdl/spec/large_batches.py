"""The keys of `train` that make a large batch work: a growing size, rate scaling and LARC."""

from typing import Annotated, Literal

from pydantic import Field

from hpcdl.spec.base import Count, Model
from hpcdl.spec.by_epoch import by_epoch

BatchSize = Annotated[int | dict[int, int], *by_epoch("size", "{1: 32, 5: 128}")]


class RateScaling(Model):
    rule: Literal["linear", "sqrt"] = Field(default="linear", description="linear suits SGD; sqrt, Adam and RMSprop.")
    base_batch: Count = Field(description="The batch size that the model's own learning rate was tuned at.")
    warmup_epochs: float = Field(
        default=0, ge=0, allow_inf_nan=False, description="The rate moves from the model's own to the scaled one."
    )
    schedule_in: Literal["updates", "base_batches"] = Field(
        default="updates", description="What the steps of the model's own LearningRateSchedule count."
    )


class Larc(Model):
    trust_coefficient: float = Field(
        default=0.002, gt=0, allow_inf_nan=False, description="The longest step, as a share of the tensor's norm."
    )
    clip: bool = Field(default=True, description="false multiplies each gradient by its trust ratio, as LARS does.")
    epsilon: float = Field(default=0, ge=0, allow_inf_nan=False, description="Added to the gradient's norm.")
