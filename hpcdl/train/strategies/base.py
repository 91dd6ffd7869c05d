"""What the training loop asks of a strategy."""

from abc import ABC, abstractmethod
from typing import Any

from hpcdl.train.learner import LoadedBatch


class Strategy(ABC):
    """Turns batches into updates, and keeps the job's groups in agreement. All ranks call each method together."""

    @property
    @abstractmethod
    def has_chief(self) -> bool:
        """Whether the chief is a rank of this group."""

    @abstractmethod
    def step(self, batch: LoadedBatch) -> float:
        """Trains on one batch, and returns this rank's part of its loss. Other groups need not call it."""

    @abstractmethod
    def from_chief(self, value: Any) -> Any:
        """Gives every rank the chief's plain value."""

    @abstractmethod
    def agree(self, save: bool, stop: bool) -> tuple[bool, bool]:
        """Returns whether the chief's group wants a checkpoint, and whether any group was told to stop."""

    @abstractmethod
    def call(self, hook: str, *arguments: Any) -> None:
        """Runs a hook of the callbacks, and has all groups follow what it changes."""

    def settle(self, *, with_optimizer: bool = False) -> None:  # noqa: B027
        """Makes the learner hold the weights that are to be validated and saved, and the chief's also the optimizer."""

    def fetch_optimizer(self, *, only_settings: bool = False) -> None:  # noqa: B027
        """Brings the chief's optimizer up to date, if servers do its work."""

    def after_restore(self) -> None:  # noqa: B027
        """Called when the chief's group has loaded a checkpoint."""

    def end_epoch(self) -> None:  # noqa: B027
        """Called when the epoch has been added to the history."""
