"""The user's Keras callbacks. They run on the leader alone, and the other ranks follow what they decide and change."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import probes
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.decay import Decay
from hpcdl.frameworks.keras.internals import access
from hpcdl.frameworks.keras.internals.layers import all_layers, plain_settings
from hpcdl.frameworks.keras.state import TrainingState
from hpcdl.spec.train import TrainSpec
from hpcdl.train import plain
from hpcdl.train.learner import Callbacks
from hpcdl.train.mpi_group import MpiGroup
from hpcdl.usercode import load_function

HOOKS = [
    f"on_{stage}_{edge}"
    for stage in ("train", "epoch", "train_batch", "test", "test_batch")
    for edge in ("begin", "end")
]
_OLD_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}
# Keras flips the sign of min_delta when it first looks at the monitored value, and does so again after a resume.
_NOT_STATE = ("params", "min_delta")


class _Params(dict):
    """The callbacks' `params`.

    It notes when one reads the number of epochs, for then the training cannot be extended.
    """

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks

    def __getitem__(self, key: str) -> Any:
        self._callbacks.know_the_length |= key == "epochs"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._callbacks.know_the_length |= key == "epochs"
        return super().get(key, default)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def plain_attributes(callbacks: Iterable[tuple[int, Any]]) -> Iterator[tuple[tuple[int, str], Any, str]]:
    """Yields the key, value and digest of each attribute of these numbered callbacks that a checkpoint can hold."""
    for number, callback in callbacks:
        for name, value in vars(callback).items():
            arrays: dict[str, np.ndarray] = {}
            try:
                digest = xxhash.xxh3_128(json.dumps(plain.encode(value, arrays)).encode())
            except plain.NotPlain:
                continue
            for array in arrays.values():
                digest.update(array.tobytes())
            if name not in _NOT_STATE:
                yield (number, name), value, digest.hexdigest()


class KerasCallbacks(Callbacks):
    """Calls the user's callbacks and `lr_decay` on the leader, and broadcasts what they change."""

    def __init__(
        self,
        spec: TrainSpec,
        model: Any,
        state: TrainingState,
        group: MpiGroup,
        around: Callable[[], AbstractContextManager],
    ) -> None:
        """Each hook runs inside a block of `around`."""
        super().__init__()
        self._spec, self._model, self._state, self._group, self._around = spec, model, state, group, around
        self._params = _Params(self)
        self._load()

    def _load(self) -> None:
        spec, group = self._spec, self._group
        decay = [Decay(spec.lr_decay, self._model.optimizer)] if spec.lr_decay else []
        self._list = [*decay, *(_load(spec.callbacks) if spec.callbacks else [])] if group.chief else []
        if decay and group.broadcast(any(isinstance(cb, keras.callbacks.LearningRateScheduler) for cb in self._list)):
            raise HpcdlError(f"{spec.callbacks} has a LearningRateScheduler, which would undo lr_decay; use only one")
        self._at_start: dict[tuple[int, str], str] = {}
        self._as_made = self._digests()
        self._settings = self._python_settings()
        self.hooks = group.broadcast({hook for hook in HOOKS for cb in self._list if _overrides(cb, hook)})

    def become_chief(self, epochs: int, steps: int) -> None:
        self._load()
        self.attach(epochs, steps, resuming=True)
        if "on_train_begin" in self.hooks:
            with probes.restoring(self._state.everything()):
                self.call("on_train_begin", {})
        self.mark_start()

    def attach(self, epochs: int, steps: int, *, resuming: bool) -> None:
        self._params.update(verbose=0, epochs=epochs, steps=steps)
        for callback in self._list:
            callback.set_model(self._model)
            callback.set_params(self._params)
            if isinstance(callback, keras.callbacks.History):
                self._model.history = callback
            if resuming and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True

    def count_steps(self, steps: int) -> None:
        self._params["steps"] = steps

    def call(self, hook: str, *arguments: Any) -> list[str]:
        model, named = self._model, self._state.named
        model.stop_training, model.stop_evaluating = self.stop_training, self.stop_evaluating
        with self._around():
            with access.watching() as written, self._state.whole():
                for callback in self._list:
                    getattr(callback, hook)(*arguments)
            # Watching misses what a compiled function writes, so it is only relied on where sending all would be dear.
            changed = [name for name, variable in named.items() if "batch" not in hook or id(variable) in written]
            if self._list and "batch" not in hook:
                self._refuse_changed_settings()
            decided = (changed, model.stop_training, model.stop_evaluating)
            changed, self.stop_training, self.stop_evaluating = self._group.broadcast(decided)
            self._state.broadcast([named[name] for name in changed])
        return changed

    def mark_start(self) -> None:
        """Notes the attributes as they are now. Those that stay so are settings, and are left out of checkpoints."""
        self._at_start = self._digests()

    def snapshot(self, *, with_start: bool = False) -> tuple[Any, dict[str, np.ndarray]]:
        """The callbacks' changed attributes and the global random states, for a checkpoint.

        `with_start` adds what `on_train_begin` has set, for callbacks that will begin on a trained model.
        """
        if not self._list:
            return None, {}
        marks = (self._at_start, self._as_made) if with_start else (self._at_start,)
        changed = {key: value for key, value, digest in self._attributes() if any(m.get(key) != digest for m in marks)}
        arrays: dict[str, np.ndarray] = {}
        state = {"attributes": changed, "python": random.getstate(), "numpy": np.random.get_state()}
        return {"classes": self._classes(), "state": plain.encode(state, arrays)}, arrays

    def restore(self, saved: Any, arrays: Mapping[str, np.ndarray], source: str) -> None:
        if not self._list:
            return
        if not saved or saved["classes"] != self._classes():
            raise HpcdlError(f"{source} was saved with other callbacks. To train from the start, use --force")
        state = plain.decode(saved["state"], arrays)
        for (number, name), value in state["attributes"].items():
            setattr(self._list[number], name, value)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])

    def _digests(self) -> dict[tuple[int, str], str]:
        return {key: digest for key, _, digest in self._attributes()}

    def _classes(self) -> list[str]:
        return [type(callback).__name__ for callback in self._list]

    def _attributes(self) -> Iterator[tuple[tuple[int, str], Any, str]]:
        return plain_attributes(enumerate(self._list))

    def _python_settings(self) -> dict[tuple[str, str], Any]:
        owners = [*all_layers(self._model), self._model.optimizer] if self._list else []
        return {
            (f"{owner.name}.{name}", str(id(owner))): value
            for owner in owners
            for name, value in plain_settings(owner).items()
        }

    def _refuse_changed_settings(self) -> None:
        now = self._python_settings()
        for key, value in self._settings.items():
            if now.get(key) != value:
                raise HpcdlError(
                    f"a callback changed {key[0]}, a Python value that the compiled step does not see again. "
                    "Keep it in a keras.Variable and assign to that, or set it in the model's function"
                )


def _load(reference: str) -> list[Any]:
    made = load_function(reference)()
    callbacks = list(made) if isinstance(made, list | tuple) else [made]
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise HpcdlError(f"{reference} must return Keras callbacks, but returned {type(callback).__name__}")
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise HpcdlError(f"{reference}: leave BackupAndRestore out; hpcdl saves and resumes the training itself")
    if not any(isinstance(callback, keras.callbacks.History) for callback in callbacks):
        callbacks.append(keras.callbacks.History())
    return callbacks


def _overrides(callback: Any, hook: str) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(keras.callbacks.Callback, name)
        for name in (hook, _OLD_NAMES.get(hook, hook))
    )
