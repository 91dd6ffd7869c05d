"""Finds a framework's module by name, and says what it must offer beside a `Learner`."""

import importlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

if TYPE_CHECKING:
    from hpcdl.data.feed import Share
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.group import Group
    from hpcdl.train.learner import Learner, Setup
    from hpcdl.train.param_server.pushes import Span
    from hpcdl.train.task import Task

STAND_IN_VARIABLE = "HPCDL_TEST_FRAMEWORK"
"""Names a module that stands in for every framework, so that tests of the trainer need none."""


class Predictor(Protocol):
    """A trained model, loaded on one rank to predict."""

    device: str
    warnings: list[str]
    targets: list[dict[str, Any]]
    """For each target: its `field`, the path of its `output`, the rule for `classes` if it has any, their `class_axis`,
    whether their scores are known to be `logits`, and the field of its `weights` in training."""

    def predict(self, arrays: Mapping[str, Any]) -> dict[tuple, np.ndarray]:
        """The model's outputs for these fields, each by its path of keys and indices in what the model returns.

        It collates ragged fields as the training did, and leaves the outputs collated.
        """


class ShardOptimizer(Protocol):
    """The model's optimizer on one parameter server's pieces of the weights. Arrays are flat, one for each span."""

    def take_on(self, spans: Sequence["Span"]) -> None:
        """Makes these spans of the weights the only ones that this optimizer holds and updates."""

    def assign(self, values: Sequence[np.ndarray]) -> None:
        """Sets the values of the spans."""

    def apply(self, gradients: Sequence[np.ndarray], unused: Collection[str]) -> list[np.ndarray]:
        """Updates all but the `unused` weights. Returns the new values, which later updates leave as they are."""

    def scalars_for_groups(self) -> dict[str, float]:
        """Variables that a group needs for its next backward pass, such as the loss scale."""

    def state(self, *, only_settings: bool) -> dict[str, tuple[int, tuple[int, ...], np.ndarray]]:
        """For each variable: where this server's piece starts in its flat form, its whole shape, and the piece.

        With `only_settings`, it gives only the learning rate, the counters and the like.
        """

    def wanted(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
        """The start and stop of this server's piece, for each of these optimizer variables that it holds one of."""

    def load_state(self, pieces: Mapping[str, np.ndarray]) -> None:
        """Sets the optimizer's variables from the pieces that it `wanted`."""


class Framework(Protocol):
    """A package under `hpcdl.frameworks`. Importing it is quick: the framework itself loads when it is needed."""

    def world(self, first_rank: int = 0, job_size: int | None = None) -> "Group":
        """The ranks of this launch. If it is one group of several, they begin at `first_rank` of `job_size`."""

    def make_learner(self, setup: "Setup") -> "Learner": ...

    def make_shard_optimizer(self, spec: "TrainSpec", groups: int) -> ShardOptimizer: ...

    def make_predictor(self, folder: Path, card: Mapping[str, Any], samples: "Share") -> Predictor:
        """Loads the model from the train step's output in `folder`, whose model.json is `card`."""

    def preload(self, device: str, task: "Task | None" = None) -> Callable[[], None]:
        """Imports the framework for `train.device`, and as `task` needs it. It starts no MPI and takes no device.

        Returns a function that undoes what a training has set in the framework.
        """

    def check_device(self, group: "Group") -> tuple[str, list[str]]:
        """Multiplies on this rank's device and sums over the group. Returns the device's name, and warnings."""


def load_framework(name: str) -> Framework:
    return cast(Framework, importlib.import_module(os.environ.get(STAND_IN_VARIABLE) or f"hpcdl.frameworks.{name}"))
