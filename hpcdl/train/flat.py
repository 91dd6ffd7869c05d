"""Flat buffers of weights and gradients, for a learner that has them as arrays by name."""

from collections.abc import Callable, Sequence

import numpy as np

from hpcdl.train.learner import Arrays, FlatWeights, Variables, Weight


class JoinedArrays(FlatWeights):
    """`FlatWeights` that copy a learner's variables into flat arrays and back."""

    def __init__(
        self, variables: Variables, gradients: Callable[[], Arrays], buffers: Sequence[Sequence[Weight]]
    ) -> None:
        """`gradients` gives those of the latest batch, and leaves out the weights that it did not use."""
        self._variables, self._gradients, self._buffers = variables, gradients, buffers
        self._weights = [weight for buffer in buffers for weight in buffer]

    def read(self) -> list[np.ndarray]:
        return self._join(self._variables.read(weight.name for weight in self._weights))

    def write(self, flats: Sequence[np.ndarray], *, hand_over: bool) -> None:
        values: Arrays = {}
        for buffer, flat in zip(self._buffers, flats, strict=True):
            pieces = np.split(flat, np.cumsum([weight.size for weight in buffer])[:-1])
            values |= {weight.name: piece for weight, piece in zip(buffer, pieces, strict=True)}
        self._variables.write(values)

    def gradients(self) -> tuple[list[np.ndarray], list[str]]:
        values = self._gradients() | self._variables.read(w.name for w in self._weights if w.decay is not None)
        unused = {w.name: np.zeros(w.size, w.dtype) for w in self._weights if w.name not in values}
        return self._join(values | unused), list(unused)

    def _join(self, values: Arrays) -> list[np.ndarray]:
        return [joined([values[weight.name] for weight in buffer], buffer[0].dtype) for buffer in self._buffers]


def joined(arrays: Sequence[np.ndarray], dtype: str) -> np.ndarray:
    """Flattens arrays and lays them end to end, a lone one without a copy. A complex number becomes two real ones."""
    flats = [np.ravel(array).view(array.real.dtype).astype(dtype, copy=False) for array in arrays]
    return flats[0] if len(flats) == 1 else np.concatenate(flats)
