"""Hands each rank its share of every global batch, read ahead in the background. Ranks never talk to each other."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from hpcdl.data.permutation import Permutation
from hpcdl.data.ragged import Ragged, values_of
from hpcdl.errors import HpcdlError
from hpcdl.usercode import load_function

if TYPE_CHECKING:
    from hpcdl.data.dataset import Dataset

Augment = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
Value = TypeVar("Value")

_LATER = "+"
"""Parts a field's name from the number of a rollout's later step. It is in no field's name."""

# Small batches are read many at a time, which spreads the cost per shard and leaves the interpreter to the model.
_BYTES_PER_READ = 4 << 20
_SAMPLES_PER_READ = 1 << 14
_READS_AHEAD = 2
_SAMPLES_COMPARED = 64


@dataclass(frozen=True)
class Share:
    """One rank's part of a global batch."""

    arrays: dict[str, Any]
    """The samples by field, of which there may be none. A ragged field is a `Ragged`."""
    indices: np.ndarray
    total: int
    """The samples in the global batch, over all ranks."""


@dataclass(frozen=True)
class Chains:
    """The rollouts that a feed gives in place of single samples: where they start, and how they go on."""

    starts: np.ndarray
    steps: int
    following: Callable[[np.ndarray], np.ndarray]
    """Gives the samples that come one step after some others."""
    fields: Sequence[str]
    """The fields of the steps after the first. A share has them under the names that `by_step` takes apart."""


def sample_of(arrays: Mapping[str, Any], number: int) -> dict[str, np.ndarray]:
    return {name: array[number] if isinstance(array, Ragged) else array[number, ...] for name, array in arrays.items()}


def by_step(arrays: Mapping[str, Value]) -> list[dict[str, Value]]:
    """The fields of each step of a share's rollouts. Single samples have one step."""
    steps: dict[int, dict[str, Value]] = {0: {}}
    for key, array in arrays.items():
        name, _, step = key.partition(_LATER)
        steps.setdefault(int(step or 0), {})[name] = array
    return [steps[step] for step in sorted(steps)]


def in_one(steps: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    """Joins the fields of a rollout's steps in one dict, which is the reverse of `by_step`."""
    return {
        f"{name}{_LATER}{step}" if step else name: array
        for step, arrays in enumerate(steps)
        for name, array in arrays.items()
    }


class Feed:
    """The shares of one rank.

    `augment` is a function, or names one as `file.py:function`. It sees all fields of a sample.
    """

    def __init__(
        self,
        ds: "Dataset",
        fields: Sequence[str],
        rank: int,
        node_of_rank: Sequence[int],
        augment: Augment | str | None = None,
        chains: Chains | None = None,
    ) -> None:
        self._ds, self._fields = ds, ds.sources_of(fields)
        self.ragged = [name for name in self._fields if name in ds.ragged]
        self._augment = load_function(augment) if isinstance(augment, str) else augment
        self._chains, self.samples = chains, len(chains.starts if chains else ds)
        """The number of samples in an epoch, on all ranks."""
        if holdings := ds._holdings():
            if chains:
                raise HpcdlError(f"rollout: {ds.path} holds only a part of the dataset, and each node needs all of it")
            self._node, runs = holdings
            peers = [peer for peer, node in enumerate(node_of_rank) if node == node_of_rank[rank]]
            if self._node != node_of_rank[rank] or set(node_of_rank) != set(range(len(runs))):
                raise HpcdlError(
                    f"{ds.path} holds only part {self._node + 1} of {len(runs)} of the dataset, so it can only be "
                    f"read by ranks on all of the {len(runs)} nodes that it was staged to, in the same order"
                )
        else:
            self._node, runs, peers = 0, [np.array([[0, self.samples]])], list(range(len(node_of_rank)))
        self._place, self._peers = peers.index(rank), len(peers)
        self._held = [int(node_runs[:, 1].sum()) for node_runs in runs]
        self._held_before = [0, *accumulate(self._held)]
        self._firsts, counts = runs[self._node].T
        self._before = np.cumsum(counts) - counts

    def steps(self, batch_size: int) -> int:
        if batch_size < 1:
            raise ValueError(f"a batch needs at least one sample, not {batch_size}")
        return -(-self.samples // batch_size)

    def epoch(
        self, batch_size: int, *, seed: int = 0, epoch: int = 0, shuffle: bool = True, start: int = 0
    ) -> Iterator[Share]:
        """Yields this rank's shares of one epoch, from step number `start` on."""
        if start < 0:
            raise ValueError(f"an epoch has no step {start}")
        steps, together = range(start, self.steps(batch_size)), self.steps_per_read(batch_size)
        read = self.bulk_reader(batch_size, seed, epoch, shuffle)
        return read_ahead(lambda first: read(steps[first : first + together]), range(0, len(steps), together))

    def steps_per_read(self, batch_size: int) -> int:
        """The number of steps whose shares `epoch` reads at once."""
        fields = [*self._fields, *(list(self._chains.fields) * (self._chains.steps - 1) if self._chains else ())]
        sample_bytes = sum(map(self._ds.sample_bytes, fields))
        rows = max(1, batch_size * self._held[self._node] // self.samples // self._peers)
        rows_per_read = 256 if self._augment else _SAMPLES_PER_READ
        return max(1, min(_BYTES_PER_READ // max(1, rows * sample_bytes), rows_per_read // rows, 256))

    def reader(self, batch_size: int, *, seed: int = 0, epoch: int = 0, shuffle: bool = True) -> Callable[[int], Share]:
        """A function that reads the share of any step, for the same shares as `epoch` in any order."""
        read = self.bulk_reader(batch_size, seed, epoch, shuffle)
        return lambda step: read([step])[0]

    def unlike_samples(self) -> Share | None:
        """A batch of a short, a medium and a long sample of this node. None unless a field is ragged."""
        held = self._held[self._node]
        if not (held and self.ragged):
            return None
        indices = self._indices(np.unique(np.linspace(0, held - 1, _SAMPLES_COMPARED).astype(np.int64)))
        lengths = np.array([self._ds.lengths(name, indices) for name in self.ragged])
        filled = lengths.all(axis=0) | ~lengths.all(axis=0).any()
        ranked = indices[filled][np.argsort(lengths.sum(axis=0)[filled], kind="stable")]
        chosen = ranked[np.unique([0, len(ranked) // 2, len(ranked) - 1])]
        return Share(self._load(chosen, (0, 0)), chosen, len(chosen))

    def first(self, count: int) -> Share:
        """The first samples that this rank's node holds, which may be fewer than `count`."""
        indices = self._indices(np.arange(min(count, self._held[self._node])))
        return Share(self._load(indices, (0, 0)), indices, len(indices))

    def bulk_reader(
        self, batch_size: int, seed: int, epoch: int, shuffle: bool
    ) -> Callable[[Sequence[int]], list[Share]]:
        """A function that reads the shares of several steps at once."""
        order = Permutation(self._held[self._node], seed, epoch, self._node) if shuffle else None

        def read(steps: Sequence[int]) -> list[Share]:
            spans = [self._span(step, batch_size) for step in steps]
            positions = np.concatenate([np.arange(span.start, span.stop) for span, _ in spans])
            indices = self._indices(positions if order is None else order[positions])
            arrays = self._load(indices, (seed, epoch))
            cuts = np.cumsum([0] + [len(span) for span, _ in spans]).tolist()
            return [
                Share({name: array[low:high] for name, array in arrays.items()}, indices[low:high], total)
                for low, high, (_, total) in zip(cuts, cuts[1:], spans, strict=False)
            ]

        return read

    def _span(self, step: int, batch_size: int) -> tuple[range, int]:
        """This rank's positions in its node's order, and the size of the global batch."""
        begin, end = step * batch_size, min((step + 1) * batch_size, self.samples)
        low, high = self._used(begin, self._node), self._used(end, self._node)
        each, extra = divmod(high - low, self._peers)
        first = low + self._place * each + min(self._place, extra)
        return range(first, first + each + (self._place < extra)), end - begin

    def _used(self, count: int, node: int) -> int:
        """How many of the epoch's first `count` samples are this node's."""
        return self._used_before(count, node + 1) - self._used_before(count, node)

    def _used_before(self, count: int, node: int) -> int:
        """How many of the epoch's first `count` samples belong to the nodes with lower numbers.

        Halving the nodes again and again gives shares that never shrink and always add up to `count`.
        """
        sums, low, high, before = self._held_before, 0, len(self._held), 0
        while low < node < high:
            middle = (low + high) // 2
            left = count * (sums[middle] - sums[low]) // max(1, sums[high] - sums[low])
            if node < middle:
                high, count = middle, left
            else:
                low, before, count = middle, before + left, count - left
        return before if node == low else before + count

    def _indices(self, positions: np.ndarray) -> np.ndarray:
        if self._chains:
            return self._chains.starts[positions]
        run = np.searchsorted(self._before, positions, side="right") - 1
        return self._firsts[run] + positions - self._before[run]

    def _load(self, indices: np.ndarray, seed: tuple[int, int]) -> dict[str, np.ndarray]:
        # A rank without samples still needs the shapes that augmenting gives, so it borrows one.
        borrows = self._augment and not len(indices) and len(self._firsts)
        starts = samples = self._indices(np.zeros(1, np.int64)) if borrows else indices
        steps = [self._take(samples, self._fields, seed, starts)]
        while self._chains and len(steps) < self._chains.steps:
            samples = self._chains.following(samples)
            steps.append(self._take(samples, self._chains.fields, seed, starts))
        return {name: array[: len(indices)] for name, array in in_one(steps).items()}

    def _take(
        self, indices: np.ndarray, fields: Sequence[str], seed: tuple[int, int], starts: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Reads and augments samples.

        All steps of a rollout are seeded by its start, so they are flipped or cropped alike.
        """
        if not self._augment or not len(indices):
            return self._ds.take(indices, fields)
        batch, samples = self._ds.take(indices), []
        masks = {name: mask for name, mask in self._ds.masks.items() if name in fields and mask in fields}
        before = {name: (values_of(batch[name]) == 0, values_of(batch[mask]).copy()) for name, mask in masks.items()}
        for row, start in enumerate(starts.tolist()):
            rng = np.random.default_rng([seed[0] % 2**64, seed[1], start])
            sample = self._augment(sample_of(batch, row), rng)
            if not isinstance(sample, Mapping) or not set(fields) <= set(sample):
                raise HpcdlError(f"augment must return the sample: a dict with {', '.join(fields)}")
            samples.append(sample)
        arrays = {name: _stack(name, samples, batch[name]) for name in fields}
        for name, array in arrays.items():
            if (indexed := self._ds.ragged.get(name)) and (found := array.first_outside(arrays[indexed])):
                raise HpcdlError(f"augment spoilt '{name}' in sample {indices[found[0]]}: {found[1]}")
        for name, mask in masks.items():
            if _mask_was_not_moved(*before[name], values_of(arrays[name]) == 0, values_of(arrays[mask])):
                raise HpcdlError(f"augment moved the values of '{name}', but not its mask; treat '{mask}' alike")
        return arrays


def _mask_was_not_moved(zeros: np.ndarray, mask: np.ndarray, new_zeros: np.ndarray, new_mask: np.ndarray) -> bool:
    """Whether `augment` has moved a field's values but not its mask.

    Missing values are zeros, so it has if equally many zeros now lie elsewhere under the same mask.
    """
    if new_zeros.shape != new_mask.shape:
        return True
    is_same = np.array_equal(mask, new_mask) and zeros.sum() == new_zeros.sum()
    return bool(is_same and not new_zeros[mask == 0].all())


def _stack(name: str, samples: list[Mapping[str, Any]], given: np.ndarray | Ragged) -> Any:
    """Joins the augmented samples of one field. `given` is the field before; a ragged one may change its lengths."""
    parts, dtype = [np.asarray(sample[name]) for sample in samples], values_of(given).dtype
    free = isinstance(given, Ragged)
    if free and not all(part.ndim for part in parts):
        raise HpcdlError(f"augment gave a single value for '{name}', which is ragged")
    if len(shapes := {part.shape[free:]: part.shape for part in parts}) > 1:
        listed = " and ".join(map(str, sorted(shapes.values())[:2]))
        raise HpcdlError(f"augment gave '{name}' different shapes: {listed}")
    array = np.concatenate(parts) if free else np.stack(parts)
    # Noise from the generator is float64, which should not change the type that the model is fed.
    array = array.astype(dtype, copy=False) if array.dtype.kind == dtype.kind == "f" else array
    return Ragged(array, np.array([len(part) for part in parts]), given.indexes) if isinstance(given, Ragged) else array


def read_ahead(read: Callable[[int], list[Value]], reads: range) -> Iterator[Value]:
    """Yields all that `read` gives for these numbers, which a thread works out a few calls in advance."""
    pool = ThreadPoolExecutor(1, "hpcdl-feed")
    try:
        ahead = deque(pool.submit(read, first) for first in reads[:_READS_AHEAD])
        for number in range(len(reads)):
            shares = ahead.popleft().result()
            if number + _READS_AHEAD < len(reads):
                ahead.append(pool.submit(read, reads[number + _READS_AHEAD]))
            yield from shares
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
