"""The batches of one group among several: it asks the coordinator for a round, reads ahead, and reports the result."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hpcdl.data.feed import Feed, Share
from hpcdl.data.group_feed import GroupFeed
from hpcdl.faults import fault_point
from hpcdl.train.batches import BatchSource
from hpcdl.train.checkpoint import Position
from hpcdl.train.context import Context
from hpcdl.train.control import StopRequest
from hpcdl.train.learner import Arrays, LoadedBatch
from hpcdl.train.param_server.batch_dispatcher import SyncInterval, Turn
from hpcdl.train.param_server.coordinator import NextRequest
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.coordinator_state import NO_TALLY, add_sums, add_tally
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy

log = logging.getLogger(__name__)

_VALIDATION_ROUNDS = 8
"""The rounds of a validation for each group, which are enough to even out their speeds."""


class _Pass:
    """One pass of all groups over a split. If it is shared out, each group has `own_batches`, and some may be empty."""

    def __init__(self, feed: Feed, batch_size: int, groups: int, **order: Any) -> None:
        self._own = feed if isinstance(feed, GroupFeed) else None
        self._size = batch_size * groups if self._own else batch_size
        self.read: Callable[[int], Share] = feed.reader(self._size, **order)
        self.steps = feed.steps(batch_size)
        self.own_batches, self.parts = (feed.steps(self._size), self._own.nodes) if self._own else (0, 1)

    def has_samples(self, batch: int) -> bool:
        return not self._own or self._own.total(batch, self._size) > 0

    def step(self, turn: Turn, batch: int) -> int:
        """The batch's number among those of all groups."""
        return batch if turn.step is None else min(turn.step + batch - turn.batches.start, self.steps - 1)


class DispatchedBatches(BatchSource):
    """The `BatchSource` of a training across groups."""

    def __init__(
        self, context: Context, coordinator: CoordinatorClient, strategy: ParameterServerStrategy, stop: StopRequest
    ) -> None:
        self._context, self._coordinator, self._strategy, self._stop = context, coordinator, strategy, stop
        self._reader = ThreadPoolExecutor(1, "hpcdl-feed")
        self._ahead: dict[int, Future[LoadedBatch]] = {}
        self._wants_pause = False
        self._tally: dict[str, int] = {}
        """The counts of the round under way."""
        self._reached = 0
        self._summary: dict[str, Any] = {}
        """The totals of the last sync interval, which ended at the batch `_reached`.

        Only the chief's group has them.
        """

    def training(self) -> Iterator[LoadedBatch]:
        context, strategy, spec = self._context, self._strategy, self._context.spec
        (epoch, start), loop = context.position, context.loop
        feed, groups, since = context.learner.data.feed(epoch), self._coordinator.cluster.groups, context.steps_done
        data = _Pass(feed, context.batch_size, groups, seed=spec.seed, epoch=epoch, shuffle=spec.shuffle)
        if context.group.chief:
            self._follow_parts(data)
        due = context.saver.policy.next_step(since)
        pause_at = start + due - since if due else context.steps
        strategy.failover.store_snapshot(is_within_epoch=True)
        strategy.go_on()
        seconds, samples = loop.seconds, loop.samples
        keys = {"start": start, "pause_at": pause_at, "end": context.steps, "period": spec.round}
        for turn in self._turns(keys | {"own_batches": data.own_batches}, spec.max_lead):
            if turn.waited:
                strategy.refresh()
            trained = 0
            for step, batch in self._batches(turn, data):
                context.position, trained = Position(epoch, step), trained + batch.total
                yield batch
            if not trained:
                context.position = Position(epoch, data.step(turn, turn.batches.start))
                self._sit_out(turn, since)
                continue
            with context.clock.during("communication"):
                staleness = strategy.exchange(turn)
            fault_point("group.pushed", rank=context.group.job_rank, epoch=epoch + 1)
            self._tally |= {"samples": trained, "staleness": staleness, "lead": turn.lead}
        context.position = Position(epoch, self._reached)
        loop.seconds, loop.samples = seconds + self._summary.get("seconds", 0.0), samples
        loop.own_batches = self._summary.get("own_batches", [])
        self._note(self._summary.get("tallies", []))
        callbacks = context.learner.callbacks
        callbacks.stop_training = strategy.from_chief(bool(callbacks.stop_training))

    def validation(self, feed: Feed) -> Iterator[tuple[int, LoadedBatch]]:
        context, lockstep, groups = self._context, self._context.spec.max_lead == 0, self._coordinator.cluster.groups
        data, epoch = _Pass(feed, context.batch_size, groups, shuffle=False), context.position.epoch + 1
        period = data.steps if lockstep else max(1, data.steps // (_VALIDATION_ROUNDS * groups))
        keys = {"start": 0, "pause_at": data.steps, "end": data.steps, "period": period}
        for turn in self._turns(keys | {"own_batches": data.own_batches}, 0 if lockstep else None):
            if not any(map(data.has_samples, turn.batches)):
                self._tally, step = {}, data.step(turn, turn.batches.start)
                text = f"epoch {epoch}/{context.spec.epochs} validation {step + 1}/{data.steps}"
                context.progress.show(text, context.steps_done)
            for step, batch in self._batches(turn, data):
                fault_point("group.validation", rank=context.group.job_rank, epoch=epoch)
                yield step, batch

    def pause(self) -> None:
        self._wants_pause = True

    def figures(self) -> dict[str, Any]:
        groups = self._context.loop.groups
        return {
            "staleness_mean": sum(tally["staleness"] for tally in groups) / sum(tally["rounds"] for tally in groups),
            "staleness_max": max(tally["lead"] for tally in groups),
            "group_samples": [tally["samples"] for tally in groups],
        }

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _turns(self, keys: dict[str, int], max_lead: int | None) -> Iterator[Turn]:
        """Yields this group's turns in the next sync interval.

        Afterwards the chief's metrics hold the sums of all groups, and those of all other ranks are zero.
        """
        context, learner = self._context, self._context.learner
        failover, replication = self._strategy.failover, self._strategy.replication
        self._strategy.from_chief(None)  # until all have come, some may be reading the servers' copy
        interval = SyncInterval(number=failover.sync_interval, max_lead=max_lead, **keys)
        failover.sync_interval += 1
        self._wants_pause, self._ahead, self._tally, replication.scalar_overrides = False, {}, {}, {}
        at_start = reported = learner.metric_sums()
        added: Arrays = {}
        while True:
            overrides = replication.scalar_overrides if context.group.chief else {}
            request = NextRequest(
                sync_interval=interval, pause=self._wants_pause, scalar_overrides=overrides, tally=self._tally
            )
            with context.clock.during("waiting"):
                turn, answer = self._coordinator.next_turn(request, added)
            replication.follow(answer.fields["scalar_overrides"])
            if not turn.batches:
                break
            self._tally = {"rounds": 1}
            yield turn
            sums = learner.metric_sums()
            added, reported = {name: value - reported.get(name, 0) for name, value in sums.items()}, sums
        self._reached, self._summary = turn.batches.start, answer.fields
        learner.set_metric_sums(add_sums(at_start, answer.named) if context.group.chief else {})

    def _batches(self, turn: Turn, data: _Pass) -> Iterator[tuple[int, LoadedBatch]]:
        def load(number: int) -> Future[LoadedBatch]:
            return self._reader.submit(lambda: self._context.learner.load(data.read(number)))

        numbers = list(filter(data.has_samples, turn.batches))
        for number, following in zip(numbers, [*numbers[1:], turn.likely_next], strict=False):
            wanted = self._ahead.get(number) or load(number)
            self._ahead = {following: load(following)} if following is not None and data.has_samples(following) else {}
            with self._context.clock.during("data"):
                batch = wanted.result()
            yield data.step(turn, number), batch

    def _sit_out(self, turn: Turn, since: int) -> None:
        """Does what the loop does after a step, for a round without samples.

        The sync interval began at step `since`.
        """
        context, self._tally = self._context, {}
        if turn.together:
            with context.clock.during("waiting"):
                self._strategy.sit_out(turn)
        (epoch, step), is_due = context.position, context.group.chief and context.saver.due(since, context.steps_done)
        text = f"epoch {epoch + 1}/{context.spec.epochs} step {step + 1}/{context.steps}"
        context.progress.show(text, context.steps_done)
        self._wants_pause |= is_due or self._stop.asked(leader=context.group.leads)

    def _follow_parts(self, data: _Pass) -> None:
        """Adapts the counts if the epoch began with the data shared out otherwise. All groups count as equally far."""
        context, loop = self._context, self._context.loop
        (epoch, step), groups = context.position, self._coordinator.cluster.groups if data.own_batches else 0
        sizes = self._coordinator.cluster.group_sizes if groups else []
        if (loop.data_parts, loop.group_sizes) == (data.parts, sizes):
            return
        loop.group_sizes = sizes
        loop.data_parts, loop.own_batches = data.parts, [len(range(group, step, groups)) for group in range(groups)]
        if step:
            warning = (
                f"the data was shared out anew after step {step} of epoch {epoch + 1}, "
                "so that epoch repeats some samples and misses others"
            )
            log.warning(warning)
            context.learner.warnings.append(warning)

    def _note(self, tallies: list[dict[str, int]]) -> None:
        loop = self._context.loop
        if len(loop.groups) != len(tallies):
            # Another number of groups began this epoch. What they did together goes to the first of these.
            earlier, loop.groups = loop.groups, [dict(NO_TALLY) for _ in tallies]
            for tally in earlier if tallies else ():
                add_tally(loop.groups[0], tally)
        for total, tally in zip(loop.groups, tallies, strict=True):
            add_tally(total, tally)
            loop.samples += tally["samples"]
