"""How the weights that change are laid out in flat buffers, and how those are cut between the servers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcdl.train.learner import LARGE, Divisibility, Weight, aligned_empty
from hpcdl.train.param_server.pushes import Rule, Span, WeightPiece

_SMALLEST_CUT = 1024
"""A weight of fewer items is never cut between servers."""


@dataclass(frozen=True)
class Buffer:
    """One flat array, which holds one large weight or many small ones."""

    rule: Rule
    weights: list[Weight]

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights)


@dataclass(frozen=True)
class Part:
    """A server's span, and where it lies in the buffers."""

    buffer: int
    items: slice
    span: Span


class BufferLayout:
    """The buffers of a model. Weights share one only if they have the same rule and type."""

    def __init__(self, weights: Sequence[Weight], weight_rule: Rule, statistics_rule: Rule) -> None:
        kinds: dict[tuple[Rule, str, str], list[Weight]] = {}
        for weight in weights:
            rule = weight_rule if weight.decay is None else statistics_rule
            if weight.size:
                kinds.setdefault((rule, weight.dtype, weight.name if weight.size >= LARGE else ""), []).append(weight)
        self.buffers = [Buffer(rule, own) for (rule, _, _), own in kinds.items()]
        self._forms = [(buffer.size, buffer.weights[0].dtype) for buffer in self.buffers]
        self.decays = {
            place: np.concatenate([np.full(weight.size, weight.decay, weight.dtype) for weight in buffer.weights])
            for place, buffer in enumerate(self.buffers)
            if buffer.rule == "decay"
        }
        """The decay of each item, for the buffers with the rule `decay`, by their numbers."""

    def empty(self) -> list[np.ndarray]:
        return [aligned_empty(size, dtype) for size, dtype in self._forms]

    def cut(self, servers: int, divisibility: Divisibility) -> list[list[Part]]:
        """Cuts the buffers into about equal shares, for as many of the servers as can be given one."""
        total = sum(buffer.size for buffer in self.buffers)
        each = total if divisibility == "model" else -(-total // servers)
        shares: dict[int, list[Part]] = {}
        before = 0
        for place, buffer in enumerate(self.buffers):
            pieces: dict[int, list[WeightPiece]] = {}
            for weight in buffer.weights:
                size, start = weight.size, 0
                whole = divisibility != "item" or size < _SMALLEST_CUT or not weight.divisible
                while start < size:
                    server = (before + (size // 2 if whole else start)) // each
                    stop = size if whole else min(size, (server + 1) * each - before)
                    pieces.setdefault(server, []).append(WeightPiece(name=weight.name, start=start, stop=stop))
                    start = stop
                before += size
            first = 0
            for server, own in pieces.items():
                span = Span(rule=buffer.rule, dtype=buffer.weights[0].dtype, pieces=own)
                shares.setdefault(server, []).append(Part(place, slice(first, first + span.size), span))
                first += span.size
        return list(shares.values())
