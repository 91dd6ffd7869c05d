"""How a step's gradients are laid out for their way between ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.train.learner import LARGE

ops = keras.ops


@dataclass
class Gradients:
    """One rank's part of a batch's gradients: dense ones are to be summed over ranks, sparse ones concatenated."""

    dense: list[Tensor]
    """The large gradients, then one fused buffer for each type."""
    sparse: list[tuple[Tensor, Tensor]]
    """Rows and their indices. Keras optimizers treat repeated rows in their own way, so these are never added up."""


def wire_type(variable: Variable) -> Literal["float32", "float64"]:
    return "float32" if variable.dtype in ("float16", "bfloat16", "float32") else "float64"


class Packing:
    """Packs gradients into the buffers that ranks sum, and unpacks them.

    `statistics` are the weights that the forward pass writes, as batch norm does. They travel with the gradients.
    """

    def __init__(self, variables: Sequence[Variable], gradients: Sequence[Tensor], statistics: list[Variable]) -> None:
        self.statistics = statistics
        self._count = len(variables)
        self._variables = [*variables, *statistics]
        self.large: list[int] = []
        """The numbers of the variables whose gradients lead `Gradients.dense`."""
        self._sparse: dict[int, str] = {}
        self._fused: dict[str, list[int]] = {}
        for number, variable in enumerate(self._variables):
            if number < self._count and gradients[number] is None:
                continue
            if number < self._count and backend.is_sparse(gradients[number]):
                self._sparse[number] = gradients[number].indices.dtype.name
            elif number < self._count and self._size(number) >= LARGE:
                self.large.append(number)
            elif self._size(number):
                self._fused.setdefault(wire_type(variable), []).append(number)

    @property
    def with_gradients(self) -> list[Variable]:
        numbers = [*self.large, *self._sparse, *(number for fused in self._fused.values() for number in fused)]
        return [self._variables[number] for number in sorted(numbers) if number < self._count]

    def gradient_lengths(self) -> list[int]:
        """How many items at the start of each of `Gradients.dense` are gradients. The rest are statistics."""
        buffers = [*([number] for number in self.large), *self._fused.values()]
        return [sum(self._size(number) for number in numbers if number < self._count) for numbers in buffers]

    def pack(self, gradients: Sequence[Tensor], fraction: Tensor) -> tuple[list, list]:
        statistics = [ops.cast(v, wire_type(v)) * ops.cast(fraction, wire_type(v)) for v in self.statistics]
        values = [*gradients, *statistics]
        dense = [self._for_wire(values[number], number) for number in self.large]
        for numbers in self._fused.values():
            dense.append(ops.concatenate([ops.ravel(self._for_wire(values[number], number)) for number in numbers]))
        return dense, [(self._for_wire(values[n].values, n), values[n].indices) for n in self._sparse]

    def unpack(self, dense: Sequence[Tensor], sparse: Sequence[Any]) -> list[Tensor]:
        """Assigns the statistics, and returns a gradient or None for each variable."""
        values: list[Tensor] = [None] * len(self._variables)
        for number, gradient in zip(self.large, dense, strict=False):
            values[number] = self._from_wire(gradient, number)
        for numbers, fused in zip(self._fused.values(), dense[len(self.large) :], strict=True):
            start = 0
            for number in numbers:
                piece = ops.reshape(fused[start : start + self._size(number)], self._variables[number].shape)
                values[number] = self._from_wire(piece, number)
                start += self._size(number)
        for number, (rows, indices) in zip(self._sparse, sparse, strict=True):
            values[number] = backend.sparse(self._from_wire(rows, number), indices, self._variables[number].shape)
        for variable, value in zip(self.statistics, values[self._count :], strict=True):
            if value is not None:
                variable.assign(value)
        return values[: self._count]

    def zeros(self) -> Gradients:
        """The gradients of a rank without samples."""
        variables = self._variables
        dense = [ops.zeros(variables[number].shape, wire_type(variables[number])) for number in self.large]
        dense += [ops.zeros((sum(map(self._size, numbers)),), dtype) for dtype, numbers in self._fused.items()]
        sparse = [
            (np.zeros((0, *variables[number].shape[1:]), wire_type(variables[number])), np.zeros(0, index_type))
            for number, index_type in self._sparse.items()
        ]
        return Gradients(dense, sparse)

    def _size(self, number: int) -> int:
        return math.prod(self._variables[number].shape)

    def _for_wire(self, value: Tensor, number: int) -> Tensor:
        return ops.cast(value, wire_type(self._variables[number]))

    def _from_wire(self, value: Tensor, number: int) -> Tensor:
        dtype = self._variables[number].dtype
        return ops.cast(value if "float" in dtype else ops.round(value), dtype)
