"""What the shared loop asks of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hpcdl.frameworks.keras.replica import Batch, Replica
from hpcdl.spec.train import TrainSpec
from hpcdl.train.group import Group


@dataclass(frozen=True)
class Setting:
    spec: TrainSpec
    group: Group
    replica: Replica
    gpu_aware_mpi: bool
    watched: bool
    """Callbacks look at the model after every batch, so `settle` and `adopt` had better be cheap."""


class Strategy(ABC):
    """Turns batches into updates. Every rank of the group calls each method at the same point."""

    @abstractmethod
    def __init__(self, setting: Setting) -> None: ...

    @abstractmethod
    def step(self, batch: Batch) -> float:
        """Trains on one batch, and returns this rank's part of its loss."""

    @abstractmethod
    def settle(self) -> None:
        """Makes the model and its optimizer hold what is to be validated, shown to callbacks and saved."""

    def fetch_optimizer(self, *, only_scalars: bool = False) -> None:
        """Brings the model's optimizer up to date, if another one does its work."""
        self.settle()

    def settle_with_optimizer(self) -> None:
        """Validation needs only the weights. Callbacks and the saved model also need the optimizer."""
        self.settle()
        self.fetch_optimizer()

    def gather(self) -> dict[int, np.ndarray]:
        """Before a checkpoint. Brings the leader's variables up to date, or returns values for them by storage id."""
        self.settle_with_optimizer()
        return {}

    @abstractmethod
    def adopt(self) -> None:
        """Goes on from what the model and its optimizer hold: at the start, and after callbacks have run."""

    @abstractmethod
    def snapshot(self) -> dict[str, np.ndarray]:
        """What a checkpoint must hold beside the model and its optimizer."""

    @abstractmethod
    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes the leader's `snapshot`."""
