"""All that the trainer asks of a deep learning framework. Arrays are NumPy's, and variables are known by name.

A name is the same in every launch of a training, on any number of ranks, and is the variable's key in checkpoints.
It starts with `weights/` for what training changes in the model, and with `optimizer/` for the optimizer's state.
Unless a method says otherwise, all ranks of a group call it at the same point.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.spec.train import TrainSpec
from hpcdl.train.checkpoint import Position
from hpcdl.train.group import Group
from hpcdl.train.inputs import TrainingData
from hpcdl.train.task import Task

WEIGHTS, OPTIMIZER = "weights/", "optimizer/"
LARGE = 2**18
"""Arrays of fewer items travel joined, since a message costs more than their copy."""
ALIGNMENT = 64
Arrays = dict[str, np.ndarray]
Divisibility = Literal["item", "tensor", "model"]
"""The smallest part of the weights that the optimizer can update without the rest."""


def aligned_empty(size: int, dtype: str) -> np.ndarray:
    """A flat array that a framework can take over without a copy."""
    length = size * np.dtype(dtype).itemsize
    raw = np.empty(length + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:length].view(dtype)


@dataclass(frozen=True)
class Setup:
    """What a learner is made from."""

    spec: TrainSpec
    task: Task
    group: Group
    groups: int = 1
    """The number of groups in the training."""
    choices: Mapping[str, Any] | None = None
    """The `Learner.choices` of an earlier launch, which this one is to keep."""

    @property
    def is_sharded(self) -> bool:
        """Whether each rank holds only some rows of the large variables."""
        return bool(self.spec.shard) and self.group.size > 1


@dataclass(frozen=True)
class Weight:
    """A variable of the model that training changes, and that parameter servers therefore hold."""

    name: str
    size: int
    dtype: Literal["float32", "float64"]
    """The type in which it travels."""
    decay: float | None = None
    """None if it has gradients. Otherwise it is a moving average, of which each forward pass keeps this fraction."""
    divisible: bool = True
    """Whether parameter servers may each hold a piece of it."""


class Variables(ABC):
    """The variables that are equal on all ranks of `group`. The defaults are for a model that is not cut."""

    group: Group
    finite: Collection[str]
    """The variables in which an infinite value means that the training has diverged."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all variables that exist now. An optimizer may add some with its first update."""

    @abstractmethod
    def read(self, names: Iterable[str]) -> Arrays:
        """This rank's values, to be read only. Later steps do not change them."""

    @abstractmethod
    def write(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets variables on this rank alone. Each value is copied, and cast and reshaped to fit."""

    def broadcast(self, names: Sequence[str]) -> None:
        """Gives every rank the leader's values."""
        group = self.group
        if group.size == 1 or not names:
            return
        values = self.read(names) if group.leads else {}
        listed = group.broadcast([(name, value.shape, value.dtype) for name, value in values.items()])
        for name, shape, dtype in listed:
            group.broadcast_in_place(values.setdefault(name, np.empty(shape, dtype)))
        if not group.leads:
            self.write(values)

    def is_sharded(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether each rank has only its rows of a variable of this shape. Its values are then `OwnRows`."""
        return False

    def describe(self, name: str) -> str:
        """The name that the user's model gives a variable, for messages."""
        return name

    def holds(self, name: str) -> bool:
        """Whether this rank's stage has the variable."""
        return True

    def whole(self) -> AbstractContextManager[None]:
        """In the block, the group's leader can read and write the variables of all stages."""
        return nullcontext()


class Callbacks:
    """Code that runs between steps in the chief's group, under the names of Keras's hooks. This class has none."""

    def __init__(self) -> None:
        self.hooks: set[str] = set()
        """The names of the hooks that need to be called."""
        self.know_the_length = False
        """Whether the steps so far depend on the number of epochs, so that a longer training cannot go on from them."""
        self.stop_training = self.stop_evaluating = False

    def attach(self, epochs: int, steps: int, *, resuming: bool) -> None:
        """Tells the callbacks the `epochs` and the `steps` of each, before `on_train_begin`."""

    def count_steps(self, steps: int) -> None:
        """Tells the callbacks the new number of steps in an epoch, once the batch has grown."""

    def call(self, hook: str, *arguments: Any) -> list[str]:
        """Calls a hook of all callbacks. For a batch's hook, it returns the variables that they have changed."""
        return []

    def mark_start(self) -> None:
        """Notes the callbacks' state after `on_train_begin`, so that later changes can be told from it."""

    def become_chief(self, epochs: int, steps: int) -> None:
        """This group takes over from a lost chief: `attach` to `mark_start` again, without changing a variable."""

    def snapshot(self, *, with_start: bool = False) -> tuple[Any, Arrays]:
        """On the chief: the callbacks' state as JSON, and arrays whose names start with `callbacks/`."""
        return None, {}

    def restore(self, saved: Any, arrays: Mapping[str, np.ndarray], source: str) -> None:
        """On the chief: puts the state of a `snapshot` back. `source` is where it was found."""


class FlatWeights(ABC):
    """The learner's `weights` as flat arrays, each of which holds some of them end to end. Nothing communicates."""

    @abstractmethod
    def read(self) -> list[np.ndarray]:
        """The weights' values. Later steps do not change these arrays."""

    @abstractmethod
    def write(self, flats: Sequence[np.ndarray], *, hand_over: bool) -> None:
        """Sets the weights. With `hand_over`, the arrays of weights with gradients may become their own memory."""

    @abstractmethod
    def gradients(self) -> tuple[list[np.ndarray], list[str]]:
        """On the leader, in place of `step`: the gradients without loss scale, and the weights that were unused.

        A weight that the forward pass writes has its value there. Under `sync` all ranks call it, and each rank of a
        sharded model gets its own rows; PyTorch's gradients then still carry the loss scale.
        """


class LoadedBatch(Protocol):
    """A rank's share of a batch, as the learner takes it."""

    @property
    def total(self) -> int:
        """The samples of all ranks."""


class Learner(ABC):
    """A model with its loss and optimizer, on one rank of a group."""

    data: TrainingData
    variables: Variables
    callbacks: Callbacks
    weights: list[Weight]
    """The weights that training changes. In a pipeline, those of this rank's stage."""
    divisibility: Divisibility
    device: str
    warnings: list[str]
    choices: dict[str, Any]
    """What was chosen by timing, as JSON. A resumed training gets it back, so that its numbers stay the same."""
    flop: float | None = None
    """The floating-point operations to train on one sample, for one step of a rollout. None if unknown."""
    loss_is_mean_over_samples = True
    stage = 0
    """In a pipeline, which part of the model this rank has."""

    @property
    def loss_scale(self) -> float | None:
        """The dynamic loss scale that goes with the loss that `backward` returned last. None without one."""
        return None

    @abstractmethod
    def load(self, share: Share) -> LoadedBatch:
        """On this rank alone, in any thread, before the step: arranges a share and starts its copy to the device."""

    @abstractmethod
    def begin(self, position: Position, *, training: bool) -> None:
        """Before an epoch's steps, or its validation. Clears the metrics, unless the steps go on from a later one."""

    @abstractmethod
    def backward(self, batch: Any, position: Position) -> float:
        """Works out the batch's gradients, summed over the group, and returns this rank's part of its loss.

        Where reading the loss would wait for a device, it may be that of the batch before.
        """

    @abstractmethod
    def step(self) -> None:
        """Updates the weights with the gradients of the latest `backward`."""

    @abstractmethod
    def flat_weights(self, buffers: Sequence[Sequence[Weight]]) -> FlatWeights:
        """Access to the `weights` and their gradients, as a flat array for each of these buffers."""

    @abstractmethod
    def evaluate(self, batch: Any, position: Position) -> None:
        """Adds the batch to the metrics."""

    @abstractmethod
    def metrics(self, *, final: bool) -> dict[str, Any]:
        """The metrics of all ranks' samples since `begin`. In validation their names start with `val`.

        `final` says that the epoch's training, or its validation, is over.
        """

    @abstractmethod
    def metric_sums(self) -> Arrays:
        """What the metrics are worked out from, summed over the group. Those of several groups can be added."""

    @abstractmethod
    def set_metric_sums(self, sums: Mapping[str, np.ndarray]) -> None:
        """Sets the `metric_sums` on this rank alone. Those that are not given become zero."""

    @abstractmethod
    def learning_rate(self) -> float | None:
        """The learning rate of the latest update. None if the weights have different ones."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """On the leader, the arrays of a checkpoint. A pipeline's can only be read in `variables.whole()`.

        Every rank of a sharded model gives its `OwnRows`, which hold until the next step.
        """

    @abstractmethod
    def load_state_dict(self, arrays: Mapping[str, Any], source: str) -> None:
        """Restores a checkpoint from the leader's `arrays`, saved by any number of ranks. `source` is their file.

        Every rank of a sharded model is given them, as `StoredArray`s.
        """

    @abstractmethod
    def export(self, out: Path) -> dict[str, Any]:
        """On the chief: writes the model's file. Returns its `inputs`, and what else its predictor needs.

        All ranks of a sharded model call it.
        """

    def finalize(self) -> None:  # noqa: B027
        """Finishes the model for its export, after the last step and its checkpoint."""

    def seeds(self) -> list[float]:
        """The leader's random state, if the other groups derive theirs from the chief's after a resume."""
        return []

    def seed_from(self, chiefs: list[float]) -> None:  # noqa: B027
        """Derives this rank's random state from the chief's `seeds`."""

    def share_counters(self) -> None:  # noqa: B027
        """Gives a pipeline's stages without gradients the counters that the others' optimizer has."""

    def of_first_learning_stage(self, value: int) -> int:
        """In a pipeline, the `value` of the first stage that has gradients."""
        return value
