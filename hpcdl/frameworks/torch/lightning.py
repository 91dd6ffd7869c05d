"""Stands in for Lightning's Trainer, and finds a LightningModule's hooks. Lightning itself is not imported."""

import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Module

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_UNSUPPORTED = {
    "optimizer_step": "return a scheduler from configure_optimizers, or use lr_scaling to warm up",
    "configure_gradient_clipping": "use clip_norm",
    "configure_callbacks": "use early_stopping; checkpoints are written without one",
    "backward": "hpcdl differentiates the loss that training_step returns",
}
AROUND_UPDATES = ("on_before_zero_grad", "on_before_optimizer_step", "on_train_batch_end")
"""The hooks that need the rank's own optimizer to make the update."""


def own_method(module: Module, name: str) -> Callable[..., Any] | None:
    """The module's method of this name, or None if it lacks one or has only Lightning's default."""
    method = getattr(module, name, None)
    is_own = callable(method) and str(getattr(method, "__module__", "")).partition(".")[0] not in _LIGHTNING
    return method if is_own else None


def call_step(step: Callable[..., Any]) -> Callable[[Any, int], Any]:
    """A step as a function of the batch and its index. Lightning lets it do without the second."""
    if len(inspect.signature(step).parameters) > 1:
        return step
    return lambda batch, index: step(batch)


def transferred(module: Module, batch: Any) -> Any:
    """The batch after the module's hooks around the copy to the device. They both find it there already."""
    for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
        batch = hook(batch, 0) if (hook := own_method(module, name)) else batch
    return batch


class Trainer:
    """What a module finds as `self.trainer`."""

    def __init__(self, epochs: int, updates: int, rank: int = 0, size: int = 1) -> None:
        self._epochs, self._updates = epochs, updates
        self.length_was_read = False
        """Whether the module has asked how long the training is, so that its steps may depend on that."""
        self.current_epoch = self.global_step = 0
        self.global_rank, self.world_size, self.is_global_zero = rank, size, rank == 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.training, self.validating = True, False
        self.sanity_checking = self.testing = self.predicting = False
        self.logger = self.progress_bar_callback = None
        self.loggers: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.strategy = SimpleNamespace(_lightning_optimizers=self.optimizers)
        self.max_steps = -1

    @property
    def max_epochs(self) -> int:
        self.length_was_read = True
        return self._epochs

    @property
    def estimated_stepping_batches(self) -> int:
        self.length_was_read = True
        return self._updates

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            raise HpcdlError("the module sets trainer.should_stop, which hpcdl does not follow; use early_stopping")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"self.trainer.{name} is not there, as hpcdl trains the module and not Lightning's Trainer"
        )


def attach(module: Module, reference: str, trainer: Trainer) -> None:
    """Does what Lightning does with a module before it looks at its weights."""
    if getattr(module, "automatic_optimization", True) is False:
        raise HpcdlError(f"{reference}: automatic_optimization is off, but hpcdl runs the optimizer itself")
    for name, instead in _UNSUPPORTED.items():
        if is_lightning(module) and own_method(module, name):
            raise HpcdlError(f"{reference}: {type(module).__name__} has its own {name}, which is not called; {instead}")
    if is_lightning(module):
        module.trainer = trainer
        module.log = lambda *_, **__: None
        module.setup(stage="fit")
        module.configure_model()


def is_lightning(module: Module) -> bool:
    return any(kind.__module__.partition(".")[0] in _LIGHTNING for kind in type(module).__mro__)
