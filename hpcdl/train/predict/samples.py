"""The samples that a prediction covers, and which rank predicts which."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hpcdl.data.dataset import Dataset


class PredictedSamples:
    """The samples of some splits, without those at the end of a series whose inputs are not all there.

    Their *rows* number them from 0, one split after another.
    """

    def __init__(self, datasets: list[Dataset], inputs: list[str]) -> None:
        self.datasets, self._last = datasets, []
        for dataset in datasets:
            last = np.arange(dataset.complete, len(dataset))
            self._last.append(last[dataset.present(inputs, last)] if len(last) else last)
        self.counts = [dataset.complete + len(last) for dataset, last in zip(datasets, self._last, strict=True)]
        self._firsts = np.cumsum([0, *self.counts]).tolist()
        self.total: int = self._firsts[-1]

    def rows(self, split: int) -> range:
        return range(self._firsts[split], self._firsts[split + 1])

    def split_of(self, row: int) -> int:
        return int(np.searchsorted(self._firsts, row, "right")) - 1

    def indices(self, split: int, rows: range | None = None) -> np.ndarray:
        """The indices in a split's dataset of some of its rows, or of all."""
        rows, complete = self.rows(split) if rows is None else rows, self.datasets[split].complete
        indices = np.arange(rows.start, rows.stop) - self._firsts[split]
        indices[indices >= complete] = self._last[split][indices[indices >= complete] - complete]
        return indices

    def share(self, done: Sequence[range], batch_size: int, rank: int, node_of_rank: Sequence[int]) -> list[range]:
        """The runs of rows that are left for this rank. Each lies in one split, and on the rank's node.

        Ranks part only at multiples of `batch_size`, so a resumed prediction forms the batches of an unbroken one.
        """
        held, peers = self._held(rank, node_of_rank)
        runs = list(_without(held, done))
        counts = [-(-run.stop // batch_size) - run.start // batch_size for run in runs]
        low, high = (sum(counts) * (peers.index(rank) + end) // len(peers) for end in (0, 1))
        own = []
        for run, count, before in zip(runs, counts, np.cumsum([0, *counts]).tolist(), strict=False):
            if low < before + count and high > max(before, low):
                first = run.start // batch_size - before
                start, stop = (first + low) * batch_size, (first + high) * batch_size
                own.append(range(max(run.start, start), min(run.stop, stop)))
        return own

    def _held(self, rank: int, node_of_rank: Sequence[int]) -> tuple[list[range], list[int]]:
        """The rows that this rank can read, and all ranks that can read them."""
        held: list[range] = []
        peers = list(range(len(node_of_rank)))
        for split, dataset in enumerate(self.datasets):
            rows, runs = self.rows(split), [(0, len(dataset))]
            if holdings := dataset._holdings():
                runs = holdings[1][holdings[0]].tolist()
                peers = [peer for peer, node in enumerate(node_of_rank) if node == node_of_rank[rank]]
            for start, count in runs:
                if run := rows[start : start + count]:
                    joins = bool(held) and rows.start < run.start == held[-1].stop
                    held.append(range(held.pop().start, run.stop) if joins else run)
        return held, peers


def batches_of(run: range, size: int) -> Iterator[range]:
    """Cuts a run of rows into batches that end at the multiples of `size`."""
    for start in range(run.start - run.start % size, run.stop, size):
        yield range(max(start, run.start), min(start + size, run.stop))


def _without(runs: Iterable[range], done: Sequence[range]) -> Iterator[range]:
    """Yields the parts of `runs` that are not in `done`. Both must be in ascending order."""
    at = 0
    for run in runs:
        start = run.start
        while at < len(done) and done[at].start < run.stop:
            if start < done[at].start:
                yield range(start, done[at].start)
            start = max(start, done[at].stop)
            if start > run.stop:
                break
            at += 1
        if start < run.stop:
            yield range(start, run.stop)
