"""Keras's weights and gradients as flat buffers, by compiled functions and with as few copies as can be."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hpcdl.frameworks.keras import backend, optimizers
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.train.learner import WEIGHTS, FlatWeights, Weight

if TYPE_CHECKING:
    from hpcdl.frameworks.keras.learner import KerasLearner

ops = keras.ops


def join(values: Sequence[Tensor], dtype: str) -> Tensor:
    flat = [ops.ravel(ops.cast(value, dtype)) for value in values]
    return flat[0] if len(flat) == 1 else ops.concatenate(flat)


def split(flat: Tensor, variables: Sequence[Variable]) -> list[Tensor]:
    pieces, start = [], 0
    for variable in variables:
        size = math.prod(variable.shape)
        piece = ops.reshape(flat if len(variables) == 1 else flat[start : start + size], variable.shape)
        pieces.append(ops.cast(piece if "float" in variable.dtype else ops.round(piece), variable.dtype))
        start += size
    return pieces


class CompiledFlatWeights(FlatWeights):
    """`FlatWeights` that join and split a Keras model's variables inside TensorFlow."""

    def __init__(self, learner: "KerasLearner", buffers: Sequence[Sequence[Weight]]) -> None:
        self._source, self._replica, self._buffers = learner, learner.replica, buffers
        named = {f"{WEIGHTS}{number}": weight for number, weight in enumerate(learner.replica.model.weights)}
        self._variables = [[named[weight.name] for weight in buffer] for buffer in buffers]
        self._read = backend.compiled(lambda: self._fuse({}), "graph")
        self._assign = backend.compiled(self._assign_buffers, "graph")
        self._gradients = backend.compiled(self._fuse_gradients, "graph")

    def read(self) -> list[np.ndarray]:
        return [backend.view(tensor) for tensor in self._read()]

    def write(self, flats: Sequence[np.ndarray], *, hand_over: bool) -> None:
        pairs = zip(self._buffers, flats, strict=True)
        self._assign([backend.handed_over(flat) if hand_over and own[0].decay is None else flat for own, flat in pairs])

    def gradients(self) -> tuple[list[np.ndarray], list[str]]:
        summed = self._source.take_gradients()
        return [backend.view(tensor) for tensor in self._gradients(summed.dense, summed.sparse)], []

    def _fuse(self, substitutes: dict[int, Tensor]) -> list[Tensor]:
        pairs = zip(self._buffers, self._variables, strict=True)
        return [join([substitutes.get(id(v), v) for v in variables], buffer[0].dtype) for buffer, variables in pairs]

    def _fuse_gradients(self, dense: list, sparse: list) -> list[Tensor]:
        replica, gradients = self._replica, {}
        scale = optimizers.dynamic_scale(replica.model.optimizer)
        for variable, gradient in zip(replica.variables, replica.packing.unpack(dense, sparse), strict=True):
            if gradient is not None:
                whole = backend.as_tensor(gradient)
                gradients[id(variable)] = whole if scale is None else whole / ops.cast(scale, whole.dtype)
        return self._fuse(gradients)

    def _assign_buffers(self, flats: list[Tensor]) -> None:
        for variables, flat in zip(self._variables, flats, strict=True):
            for variable, value in zip(variables, split(flat, variables), strict=True):
                variable.assign(value)
