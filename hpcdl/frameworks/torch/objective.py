"""What a learner asks of a module's loss. `given_loss` and `own_steps` are the two ways to work that out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from hpcdl.frameworks.torch.backend import Module, Tensor
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.device_batch import Counted, Microbatch
from hpcdl.frameworks.torch.sums import MetricSums
from hpcdl.frameworks.torch.wiring import ModuleWiring, Tensors
from hpcdl.spec.train import TrainSpec
from hpcdl.train.inputs import TrainingData


class Objective(ABC):
    """Gives a micro-batch's loss, and keeps the sums behind the metrics."""

    def __init__(self, spec: TrainSpec, module: Module, device: Device, data: TrainingData) -> None:
        self.spec, self.module, self.device = spec, module, device
        self.wiring, self.sums = ModuleWiring(spec, module, data.masks.values()), MetricSums()
        self.warnings: list[str] = []
        self.training = True
        self.averages_over: str | None = None
        """The ragged field by whose rows a module's own loss counts in the batch's, or None for samples."""

    @abstractmethod
    def loss(self, piece: Microbatch) -> Tensor:
        """The piece's part of the whole batch's loss. It also adds the piece to the sums."""

    @abstractmethod
    def compile(self) -> None: ...

    def check(self, piece: Microbatch) -> None:  # noqa: B027
        """Checks the module on a piece, before the first `loss`."""

    def weightings(self, arrays: Mapping[str, Any]) -> list[str | None]:
        """The candidates for `averages_over`, with the likeliest first."""
        return [None]

    @abstractmethod
    def count_valid(self, arrays: Mapping[str, Any]) -> dict[Counted, int]:
        """A share's part of `Microbatch.valid`."""

    def begin(self, epoch: int, *, training: bool) -> None:
        self.training = training

    def end(self, metrics: dict[str, float], *, ends_epoch: bool) -> None:  # noqa: B027
        """Called on all ranks after a pass, with its metrics so far. It may add to the sums."""

    def call_hook(self, name: str, *arguments: Any) -> None:  # noqa: B027
        """Runs the module's hook of this name from Lightning, if it has one."""

    def forget_probe(self) -> None:  # noqa: B027
        """Clears what the trial steps before training have left outside the sums."""

    def before_step(self, tensors: Tensors | None, index: int) -> None:  # noqa: B027
        """Called once for each batch of training, with this rank's share unless that is empty."""

    def after_update(self) -> None:  # noqa: B027
        """Called when the optimizer has used the batch's gradients."""
