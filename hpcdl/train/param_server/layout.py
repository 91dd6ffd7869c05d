"""How the weights that change are laid out in flat buffers, and how those are cut between the servers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.optimizers import Divisibility
from hpcdl.frameworks.keras.packing import LARGE, wire_type
from hpcdl.train.param_server.pushes import Rule, Span

ops = keras.ops
_SMALLEST_CUT = 1024
"""Smaller weights stay whole."""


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


@dataclass(frozen=True)
class Buffer:
    """One large weight, or many small ones."""

    rule: Rule
    dtype: Any
    numbers: list[int]
    """In the model's list of weights."""
    size: int


@dataclass(frozen=True)
class Part:
    """A server's span, and where it lies in the buffers."""

    buffer: int
    items: slice
    span: Span


class BufferLayout:
    def __init__(self, model: Any, rules: dict[int, Rule]) -> None:
        """`rules` names the weights that travel, by number."""
        self.weights = model.weights
        kinds: dict[tuple[Rule, str, int], list[int]] = {}
        for number, rule in sorted(rules.items()):
            if size := self._size(number):
                alone = number if size >= LARGE else -1
                kinds.setdefault((rule, wire_type(self.weights[number]), alone), []).append(number)
        self.buffers = [
            Buffer(rule, dtype, numbers, sum(map(self._size, numbers))) for (rule, dtype, _), numbers in kinds.items()
        ]
        self._read = backend.compiled(lambda: self.fuse(self.weights), "graph")
        self._assign = backend.compiled(self._assign_buffers, "graph")

    def fuse(self, values: Sequence[Tensor]) -> list[Tensor]:
        """`values` has an entry for each of the model's weights."""
        return [join([values[number] for number in buffer.numbers], buffer.dtype) for buffer in self.buffers]

    def read(self) -> list[np.ndarray]:
        """The model's weights. Later steps do not change them."""
        return [backend.view(tensor) for tensor in self._read()]

    def assign(self, buffers: Sequence[np.ndarray]) -> None:
        """Those with the rule `optimizer` become the weights' own memory, and must not be used again."""
        pairs = zip(self.buffers, buffers, strict=True)
        self._assign([backend.handed_over(flat) if buffer.rule == "optimizer" else flat for buffer, flat in pairs])

    def empty(self) -> list[np.ndarray]:
        return [backend.aligned_empty(buffer.size, buffer.dtype) for buffer in self.buffers]

    def cut(self, servers: int, divisibility: Divisibility) -> list[list[Part]]:
        """About equal shares, for as many of the servers as can be given one."""
        total = sum(buffer.size for buffer in self.buffers)
        each = total if divisibility == "model" else -(-total // servers)
        shares: dict[int, list[Part]] = {}
        before = 0
        for place, buffer in enumerate(self.buffers):
            pieces: dict[int, list[list[int]]] = {}
            for number in buffer.numbers:
                size, start = self._size(number), 0
                whole = divisibility != "item" or size < _SMALLEST_CUT or self._is_special(number)
                while start < size:
                    server = (before + (size // 2 if whole else start)) // each
                    stop = size if whole else min(size, (server + 1) * each - before)
                    pieces.setdefault(server, []).append([number, start, stop])
                    start = stop
                before += size
            first = 0
            for server, own in pieces.items():
                span = Span(rule=buffer.rule, dtype=buffer.dtype, pieces=own)
                shares.setdefault(server, []).append(Part(place, slice(first, first + span.size), span))
                first += span.size
        return list(shares.values())

    def _is_special(self, number: int) -> bool:
        weight = self.weights[number]
        return weight.constraint is not None or weight.overwrite_with_gradient

    def _size(self, number: int) -> int:
        return math.prod(self.weights[number].shape)

    def _assign_buffers(self, flats: list[Tensor]) -> None:
        for buffer, flat in zip(self.buffers, flats, strict=True):
            variables = [self.weights[number] for number in buffer.numbers]
            for variable, value in zip(variables, split(flat, variables), strict=True):
                variable.assign(value)
