"""What the loop, its source of batches and its strategy share on one rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpcdl.train import checkpoint
from hpcdl.train.checkpoint import BEST, Position
from hpcdl.train.checkpoint_arrays import OwnRows
from hpcdl.train.clock import StepClock
from hpcdl.train.control import Progress
from hpcdl.train.epochs import Epochs
from hpcdl.train.framework import Framework
from hpcdl.train.learner import Arrays, Setup
from hpcdl.train.saver import Saver

CHIEFS_ARRAYS = ("callbacks/", BEST)
"""The prefixes of the arrays in a checkpoint that are not the learner's."""


@dataclass
class LoopState:
    """What a checkpoint holds of the loop itself."""

    history: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl. Only the chief's are complete."""
    seconds: float = 0.0
    """The time spent on the steps of the unfinished epoch."""
    times: dict[str, float] = field(default_factory=dict)
    """The same time by kind, as far as the `StepClock` has been read."""
    samples: int = 0
    ended: bool = False
    """Whether a callback or `early_stopping` has stopped the training for good."""
    groups: list[dict[str, int]] = field(default_factory=list)
    """In a training across groups, what each has done in the unfinished epoch."""
    own_batches: list[int] = field(default_factory=list)
    """If the data is shared out over nodes, how many of its own batches each group has finished."""
    data_parts: int = 1
    """The number of nodes that the data was shared out over."""
    group_sizes: list[int] = field(default_factory=list)
    """The ranks of each group that `own_batches` counts for."""


class Context:
    """One rank's learner, position and checkpoints."""

    def __init__(self, framework: Framework, setup: Setup, from_chief: Callable[[Any], Any]) -> None:
        """Finds the latest checkpoint and makes the learner. `from_chief` gives every rank the chief's value."""
        self.task, self.spec, self.group = task, spec, group = setup.task, setup.spec, setup.group
        self.folders = [work / checkpoint.FOLDER for work in (task.work, *task.earlier)]
        self.is_sharded = setup.is_sharded
        lazily, readers = spec.stages > 1 or self.is_sharded, group if self.is_sharded else None
        self.found = checkpoint.latest(self.folders, spec.epochs, lazily=lazily, group=readers) if self.saves else None
        """The checkpoint to go on from and its path, until it is restored."""
        position, saved = from_chief([self.found[1].position, self.found[1].state] if self.found else [Position(), {}])
        self.resumes = bool(saved)
        self.saved_at = self.position = Position(*position)
        self.loop = LoopState(**saved.get("course", {}))
        self.learner = framework.make_learner(replace(setup, choices=setup.choices or saved))
        self.epochs, self.clock = Epochs(spec, self.learner.data.samples), StepClock(group)
        self.best_weights: dict[str, Any] = {}
        """The best epoch's weights under `early_stopping`, on the ranks that save."""
        self.open_records()

    def open_records(self) -> None:
        """Sets up the progress reports and the checkpoint writer. It is called again if this rank becomes the chief."""
        task, spec = self.task, self.spec
        self.progress = Progress(task.progress if self.group.chief else None, self.epochs.steps_before(spec.epochs))
        finite = self.learner.variables.finite
        self.saver = Saver(self.folders[0], spec.checkpoint_every, task.failure_interval, self.progress, finite)

    @property
    def saves(self) -> bool:
        """Whether this rank writes and reads checkpoints: the chief does, and every rank of a sharded model."""
        return self.group.chief or self.is_sharded

    @property
    def batch_size(self) -> int:
        return self.epochs.phase(self.position.epoch).size

    @property
    def rollout(self) -> int:
        """The steps of a rollout in the present epoch."""
        return self.epochs.phase(self.position.epoch).rollout

    @property
    def steps(self) -> int:
        """The steps of the present epoch."""
        return self.epochs.phase(self.position.epoch).steps

    @property
    def steps_done(self) -> int:
        """The steps since the start of training."""
        return self.epochs.steps_before(self.position.epoch) + self.position.step

    def describe_position(self) -> str:
        epoch, step = self.position
        return f"step {step} of epoch {epoch + 1}" if step else f"epoch {epoch}"

    def chiefs_state(self, *, with_start: bool = False) -> tuple[dict[str, Any], Arrays]:
        """The callbacks' state and the best weights, as JSON and arrays. Only a rank that `saves` has them."""
        callbacks = self.learner.callbacks
        saved, arrays = callbacks.snapshot(with_start=with_start)
        state = {"callbacks": saved, "only_for_epochs": self.spec.epochs if callbacks.know_the_length else None}
        return state, arrays | {BEST + name: value for name, value in self.best_weights.items()}

    def restore_chiefs_state(self, state: Mapping[str, Any], arrays: Mapping[str, Any], source: str) -> None:
        self.learner.callbacks.know_the_length |= state["only_for_epochs"] is not None
        self.learner.callbacks.restore(state["callbacks"], arrays, source)
        best = {name.removeprefix(BEST): array for name, array in arrays.items() if name.startswith(BEST)}
        self.best_weights = {
            name: OwnRows.of(array, self.group.rank, self.group.size).kept()
            if self.learner.variables.is_sharded(name, array.shape)
            else np.asarray(array)
            for name, array in best.items()
        }
