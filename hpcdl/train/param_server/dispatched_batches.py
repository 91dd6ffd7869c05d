"""The batches of one group among several: it asks the coordinator for a round, reads ahead, and reports the result."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hpcdl.data.feed import Feed, Share
from hpcdl.faults import fault_point
from hpcdl.train.batches import BatchSource
from hpcdl.train.checkpoint import Position
from hpcdl.train.context import Context
from hpcdl.train.learner import Arrays, LoadedBatch
from hpcdl.train.param_server.batch_dispatcher import SyncInterval, Turn
from hpcdl.train.param_server.coordinator import Next
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.coordinator_state import NO_TALLY, add_sums, add_tally
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy

_VALIDATION_ROUNDS = 8
"""For each group: enough to even out their speeds."""


class DispatchedBatches(BatchSource):
    def __init__(self, context: Context, coordinator: CoordinatorClient, strategy: ParameterServerStrategy) -> None:
        self._context, self._coordinator, self._strategy = context, coordinator, strategy
        self._reader = ThreadPoolExecutor(1, "hpcdl-feed")
        self._ahead: dict[int, Future[LoadedBatch]] = {}
        self._wants_pause = False
        self._tally: dict[str, int] = {}
        """Of the round under way."""
        self._reached = 0
        self._summary: dict[str, Any] = {}
        """These two are of the last sync interval that ended. Only the chief's group has a summary."""

    def training(self) -> Iterator[LoadedBatch]:
        context, strategy, spec = self._context, self._strategy, self._context.spec
        (epoch, start), loop = context.position, context.loop
        feed = context.learner.data.feed(epoch)
        read = feed.reader(context.batch_size, seed=spec.seed, epoch=epoch, shuffle=spec.shuffle)
        due = context.saver.policy.next_step(context.steps_done)
        pause_at = start + due - context.steps_done if due else context.steps
        strategy.failover.store_snapshot(is_within_epoch=True)
        strategy.go_on()
        seconds, samples = loop.seconds, loop.samples
        keys = {"start": start, "pause_at": pause_at, "end": context.steps, "period": spec.round}
        for turn in self._turns(keys, spec.max_lead):
            if turn.waited:
                strategy.refresh()
            trained = 0
            for step, batch in self._batches(turn, read):
                context.position, trained = Position(epoch, step), trained + batch.total
                yield batch
            with context.clock.during("communication"):
                staleness = strategy.exchange(turn)
            fault_point("group.pushed", rank=context.group.job_rank, epoch=epoch + 1)
            self._tally |= {"samples": trained, "staleness": staleness, "lead": turn.lead}
        context.position = Position(epoch, self._reached)
        loop.seconds, loop.samples = seconds + self._summary.get("seconds", 0.0), samples
        self._note(self._summary.get("tallies", []))
        callbacks = context.learner.callbacks
        callbacks.stop_training = strategy.from_chief(bool(callbacks.stop_training))

    def validation(self, feed: Feed) -> Iterator[tuple[int, LoadedBatch]]:
        context, lockstep = self._context, self._context.spec.max_lead == 0
        steps, read = feed.steps(context.batch_size), feed.reader(context.batch_size, shuffle=False)
        period = steps if lockstep else max(1, steps // (_VALIDATION_ROUNDS * self._coordinator.cluster.groups))
        for turn in self._turns(
            {"start": 0, "pause_at": steps, "end": steps, "period": period}, 0 if lockstep else None
        ):
            for step, batch in self._batches(turn, read):
                fault_point("group.validation", rank=context.group.job_rank, epoch=context.position.epoch + 1)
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
        """Of the next sync interval. Afterwards the chief's metrics hold all groups' sums, and all others' nothing."""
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
            request = Next(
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

    def _batches(self, turn: Turn, read: Callable[[int], Share]) -> Iterator[tuple[int, LoadedBatch]]:
        def load(step: int) -> Future[LoadedBatch]:
            return self._reader.submit(lambda: self._context.learner.load(read(step)))

        for step, following in zip(turn.batches, [*turn.batches[1:], turn.likely_next], strict=True):
            wanted = self._ahead.get(step) or load(step)
            self._ahead = {} if following is None else {following: load(following)}
            with self._context.clock.during("data"):
                batch = wanted.result()
            yield step, batch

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
