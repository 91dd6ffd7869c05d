"""A Keras training's variables by their names."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.model import batch_norms
from hpcdl.frameworks.keras.state import TrainingState
from hpcdl.train.learner import Arrays, Variables


class KerasVariables(Variables):
    """The `Variables` of a `KerasLearner`."""

    def __init__(self, model: Any, state: TrainingState) -> None:
        self._state, self._named, self.group = state, state.named, state.group
        # Other weights may be infinite by design, as a mask or a running minimum is.
        finite = [*model.trainable_weights, *(weight for norm in batch_norms(model) for weight in norm.weights)]
        ids = {id(backend.storage(weight)) for weight in finite}
        self.finite = {name for name, variable in state.named.items() if id(variable) in ids}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(variable.shape) for name, variable in self._named.items()}

    def read(self, names: Iterable[str]) -> Arrays:
        return {name: backend.view(backend.snapshot(self._named[name])) for name in names}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            variable = self._named[name]
            variable.assign(np.array(value, variable.dtype.as_numpy_dtype).reshape(variable.shape))

    def broadcast(self, names: Sequence[str]) -> None:
        self._state.broadcast([self._named[name] for name in names])

    def describe(self, name: str) -> str:
        return str(self._named[name].name)

    def holds(self, name: str) -> bool:
        return self._state.holds(self._named[name])

    def whole(self) -> AbstractContextManager[None]:
        return self._state.whole()
