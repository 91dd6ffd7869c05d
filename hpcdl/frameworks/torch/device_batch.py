"""A rank's share of a batch on its device, and the pieces that single forward passes take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.data.ragged import Ragged
from hpcdl.frameworks.torch.backend import Tensor

Counted = tuple[int, Any]
"""A key of `Microbatch.valid`: a rollout's step, from 0, and a target's key; or `ROWS` and a ragged field."""
ROWS = -1

Put = Callable[[Mapping[str, Any]], Callable[[], dict[str, Tensor]]]
"""Collates arrays and starts their copy to the device. The result gives the tensors."""


@dataclass(frozen=True)
class Microbatch:
    """The samples of a batch that one forward pass takes."""

    tensors: Mapping[str, Tensor]
    rows: int
    """Its samples. If the model has batch norm, the tensors hold a lone sample twice, since PyTorch refuses one."""
    total: int
    """The rows of the whole batch, on all ranks."""
    index: int
    """The number of the batch in its epoch."""
    valid: Mapping[Counted, float]
    """How many valid values the whole batch has, where a named loss leaves some out, and the rows of ragged fields."""
    lengths: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each ragged field, how many rows it has in each sample of the tensors."""

    def counts(self, field: str | None) -> tuple[int, float]:
        """The entries of a mean over this field, here and in the whole batch: rows if it is ragged, else samples."""
        if field is None or field not in self.lengths:
            return self.rows, self.total
        return int(self.lengths[field][: self.rows].sum()), self.valid[ROWS, field]


@dataclass(frozen=True)
class DeviceBatch:
    """A share whose tensors are on their way to the device."""

    share: Share
    put: Put
    tensors: Callable[[], dict[str, Tensor]]
    valid: dict[Counted, int]
    """This rank's part of `Microbatch.valid`."""

    @property
    def rows(self) -> int:
        return len(self.share.indices)

    @property
    def total(self) -> int:
        return self.share.total

    def piece(self, start: int, stop: int, index: int, valid: Mapping[Counted, float], *, pairs: bool) -> Microbatch:
        """The micro-batch of the samples from `start` to `stop`. With `pairs`, a lone sample is taken twice."""
        rows: Any = [start, start] if pairs and stop - start == 1 else slice(start, stop)
        arrays = self.share.arrays
        lengths = {name: array.counts[rows] for name, array in arrays.items() if isinstance(array, Ragged)}
        if rows == slice(0, self.rows):
            tensors = self.tensors()
        elif lengths:  # collated tensors cannot be cut by sample
            tensors = self.put({name: array[rows] for name, array in arrays.items()})()
        else:
            tensors = {name: tensor[rows] for name, tensor in self.tensors().items()}
        return Microbatch(tensors, stop - start, self.total, index, valid, lengths)
