"""Checkpoints and resumes one call of `fit` in a script.

After a restart it goes through the finished epochs again, without steps and without callbacks, so that the data is
shuffled as often as it was. Then it restores the checkpoint.
"""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpcdl.faults import fault_point
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.callbacks import plain_attributes
from hpcdl.frameworks.keras.script.journal import Journal
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.step import StepFunction
from hpcdl.frameworks.keras.state import TrainingState
from hpcdl.train import plain
from hpcdl.train.checkpoint import Checkpoint, Position

log = logging.getLogger(__name__)


class FitCall:
    """The state of one call of `fit`, which has this `number` in the script."""

    def __init__(self, model: Any, number: int, ranks: Ranks, journal: Journal | None) -> None:
        self.model, self._number, self._ranks, self._journal = model, number, ranks, journal
        self.step: StepFunction | None = None
        self.replaying = False
        self._source, self._checkpoint = journal.latest(number) if journal else ("", None)
        self._finished = ranks.group.broadcast(self._checkpoint.position.epoch if self._checkpoint else 0)
        self._callbacks: list[Any] = []
        self._settings: dict[tuple[int, str], str] = {}
        self._state: TrainingState | None = None
        self._epochs = self._epoch = self._samples = self._steps = 0
        self._started, self._first_batch = 0.0, ""

    def dispatch(self, hook: str, call: Callable[..., None], callbacks: Any, *arguments: Any, **options: Any) -> None:
        """Wraps each call of the callbacks, which all ranks make."""
        if hook == "on_train_begin":
            self._before_training(callbacks)
        elif hook == "on_epoch_begin":
            self._before_epoch(arguments[0])
        if not self.replaying:
            call(callbacks, *arguments, **options)
        if hook == "on_train_begin":
            self._settings = {key: digest for key, _, digest in self._attributes()}
        elif hook == "on_epoch_end" and self.replaying:
            if self._epoch + 1 == self._finished:
                self._restore()
        elif hook == "on_epoch_end":
            self._after_epoch(arguments[1] if len(arguments) > 1 else options.get("logs"))
        elif hook == "on_epoch_begin" and self._state and not self.replaying:
            self._ranks.meet("the start of an epoch")
            self._state.broadcast(self._state.shared)
        elif hook == "on_train_batch_end" and not self.replaying:
            self._agree_to_stop("the end of a batch")

    def attach(self, step: StepFunction, first_batch: int) -> None:
        """Connects the fit with its step function, once all variables exist. `first_batch` is a digest."""
        self._first_batch = f"{first_batch:x}"
        self.step, self._state = step, step.state()
        self._state.broadcast(self._state.shared)

    def count(self, samples: int) -> None:
        self._samples, self._steps = self._samples + samples, self._steps + 1
        fault_point("script.step", fit=self._number, epoch=self._epoch, step=self._steps, rank=self._ranks.group.rank)

    def _before_training(self, callbacks: Any) -> None:
        self._callbacks, self._epochs = callbacks.callbacks, callbacks.params.get("epochs", 0)
        for callback in self._callbacks if self._finished else ():
            if isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True

    def _before_epoch(self, epoch: int) -> None:
        self._epoch, self.replaying = epoch, epoch < self._finished
        self._samples, self._steps, self._started = 0, 0, time.monotonic()
        if self._journal:
            self._journal.show_epoch(self._number, epoch, self._epochs)

    def _agree_to_stop(self, place: str) -> None:
        """Stops all ranks if any wants to. A callback that goes by the clock may decide so on some ranks only."""
        self.model.stop_training = self._ranks.meet(place, flag=bool(self.model.stop_training)).flagged

    def _after_epoch(self, logs: dict[str, Any] | None) -> None:
        self._agree_to_stop("the end of an epoch")
        if not (self._journal and self._state):
            return
        seconds = time.monotonic() - self._started
        line = {"fit": self._number, "epoch": self._epoch + 1, **(logs or {})}
        self._journal.note_epoch({**line, "seconds": seconds, "samples_per_second": self._samples / seconds})
        is_last = self.model.stop_training or self._epoch + 1 >= self._epochs
        if self._ranks.group.broadcast(is_last or self._journal.checkpoint_is_due()):
            self._save(self._state)

    def _save(self, variables: TrainingState) -> None:
        assert self._journal
        arrays = variables.snapshot()
        checkpoint = None
        if self._ranks.leads:
            changed = {key: value for key, value, digest in self._attributes() if self._settings.get(key) != digest}
            python = {"attributes": changed, "python": random.getstate(), "numpy": np.random.get_state()}
            beside: dict[str, np.ndarray] = {}
            state = {"stopped": bool(self.model.stop_training), "python": plain.encode(python, beside)}
            state |= {"callbacks": self._classes(), "first_batch": self._first_batch}
            checkpoint = Checkpoint(Position(self._epoch + 1), state, arrays | beside)
        self._journal.save(self._number, checkpoint)

    def _restore(self) -> None:
        assert self._state and self._journal
        self._ranks.meet("resuming")
        saved = self._checkpoint or Checkpoint(Position(), {}, {})
        beside = {name: array for name, array in saved.arrays.items() if name.startswith("callbacks/")}
        state, beside = self._ranks.group.broadcast((saved.state, beside))
        if state["callbacks"] != self._classes():
            self._ranks.refuse(f"{self._source} was saved with other callbacks. To start anew, use --force")
        if state["first_batch"] != self._first_batch:
            self._ranks.warn(
                f"fit {self._number} began with another batch than before the restart. If that is not random "
                "augmentation, its data is split or labelled in another way now: give it a seed, and sort its files"
            )
        self._state.restore({name: array for name, array in saved.arrays.items() if name not in beside}, self._source)
        python = plain.decode(state["python"], beside)
        for (number, name), value in python["attributes"].items():
            setattr(self._callbacks[number], name, value)
        random.setstate(python["python"])
        np.random.set_state(python["numpy"])
        self.model.stop_training = state["stopped"]
        self._journal.resumed()
        self._checkpoint, self.replaying = None, False
        log.info("hpcdl: fit %d resumes after epoch %d", self._number, self._finished)

    def _own_callbacks(self) -> Iterator[tuple[int, Any]]:
        return ((n, c) for n, c in enumerate(self._callbacks) if not isinstance(c, keras.callbacks.ProgbarLogger))

    def _classes(self) -> list[str]:
        return [type(callback).__name__ for _, callback in self._own_callbacks()]

    def _attributes(self) -> Iterator[tuple[tuple[int, str], Any, str]]:
        return plain_attributes(self._own_callbacks() if self._journal and self._ranks.leads else ())
