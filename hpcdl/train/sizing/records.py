"""What a `scale` step asks one launch to measure, and what the ranks answer. The supervisor imports this."""

import math
from typing import Any

from pydantic import BaseModel

MEASUREMENT_FILE = "measurement.json"
INTERVAL_IN_ERRORS = 1.645
"""The standard errors from an estimate to either end of its 90% interval."""


class MeasurementRequest(BaseModel):
    """What one launch is to measure."""

    shares: list[int]
    """The samples on each rank with which steps are timed, from the most to the fewest."""
    steps: int
    noise_after: int | None = None
    """The steps to train before the gradient noise scale is measured. None if it is not."""
    most_nodes: int = 1
    """The first launch, on one node, makes sure that the data fills a batch on so many."""
    choices: dict[str, Any] = {}
    """The first launch's `Measurement.choices`. With other ones, a change in computing would pass for communication."""


class Seconds(BaseModel):
    """The time of something that was repeated."""

    mean: float
    deviation: float
    """The standard deviation of one repetition."""
    count: int

    @property
    def standard_error(self) -> float:
        return self.deviation / math.sqrt(self.count)


class StepTiming(BaseModel):
    """Training steps with one number of samples on each rank. Under `hybrid`, those of all groups."""

    share: int
    step: Seconds
    busy: Seconds
    """A step without its wait for data."""
    loading: Seconds
    """Reading and augmenting a rank's samples of one step, while nothing else runs."""
    validation: float = 0.0
    """Seconds of a validation step. Only measured on one node."""


class NoiseScale(BaseModel):
    """The batch size at which a batch's gradient has as much noise as signal, with a 90% interval."""

    estimate: float
    low: float
    high: float
    after_steps: int
    batches: int
    batch_size: int


class Measurement(BaseModel):
    """What one launch has measured, and what it has found out about the model and the data."""

    timings: list[StepTiming]
    latency: float
    """Seconds to sum one number over the ranks."""
    gradient_bytes: int
    train_samples: int
    validation_samples: int
    device: str
    warnings: list[str]
    choices: dict[str, Any] = {}
    """What the learner has chosen by timing, such as whether to use XLA."""
    has_statistics: bool = False
    """Whether the forward pass writes weights, as batch normalization does."""
    most_servers: int | None = None
    """How many parameter servers can have equal shares of the weights. None if there is no limit."""
    noise: NoiseScale | None = None
    start_seconds: float = 0.0
    """From the launch to the end of the first step. The supervisor fills it in."""
