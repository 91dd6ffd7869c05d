"""Where the loop gets its batches from, and the source of a group that trains alone."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from hpcdl.data.feed import Feed, Share
from hpcdl.train.checkpoint import Position
from hpcdl.train.context import Context
from hpcdl.train.learner import LoadedBatch


class BatchSource(ABC):
    """Gives the training loop this group's batches."""

    @abstractmethod
    def training(self) -> Iterator[LoadedBatch]:
        """Yields this group's batches up to the next point at which all ranks of the job have the same position.

        That is the end of the epoch, or the first such point after `pause`. The context's position is that of each
        batch as it is given, and of that point afterwards.
        """

    @abstractmethod
    def validation(self, feed: Feed) -> Iterator[tuple[int, LoadedBatch]]:
        """This group's batches of the validation split, with their numbers."""

    @abstractmethod
    def pause(self) -> None:
        """Makes `training` or `validation` end as soon as it can."""

    def figures(self) -> dict[str, Any]:
        """The entries that this source adds to the epoch's line of metrics.jsonl. Only the chief calls it."""
        return {}


class AllBatches(BatchSource):
    """The source of a group that trains alone: every batch of the epoch, in order."""

    def __init__(self, context: Context) -> None:
        self._context, self._paused = context, False
        self._batches: Iterator[LoadedBatch] = iter(())
        self._next: Position | None = None

    def training(self) -> Iterator[LoadedBatch]:
        context, spec, asked = self._context, self._context.spec, time.perf_counter()
        epoch, step = context.position
        if self._next != context.position:
            feed = context.learner.data.feed(epoch)
            shares = feed.epoch(context.batch_size, seed=spec.seed, epoch=epoch, shuffle=spec.shuffle, start=step)
            self._batches = self._loaded_ahead(shares)
        self._paused = False
        for batch in self._batches:
            seconds = time.perf_counter() - asked
            context.loop.seconds += seconds
            context.clock.add("data", seconds)
            yield batch
            self._next, asked = context.position, time.perf_counter()
            if self._paused:
                return

    def validation(self, feed: Feed) -> Iterator[tuple[int, LoadedBatch]]:
        self._paused = False
        for step, batch in enumerate(self._loaded_ahead(feed.epoch(self._context.batch_size, shuffle=False))):
            yield step, batch
            if self._paused:
                return

    def pause(self) -> None:
        self._paused = True

    def _loaded_ahead(self, shares: Iterator[Share]) -> Iterator[LoadedBatch]:
        """Loads the shares one ahead, so that the next batch is on its way to the device before a step begins."""
        loaded: Iterator[Any] = chain(map(self._context.learner.load, shares), [None])
        return (batch for batch, _ in pairwise(loaded))
