"""The shared loop, for one of several groups.

The groups train in sync intervals, each on the batches that it is given. Between those they meet, and all that needs
one state happens there: validation, callbacks and checkpoints. The chief, at first the leader of group 0, does what
the leader does in one group. Before each sync interval and after each epoch it sends what only it knows to the
coordinator, so that another can take its place.
"""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcdl.data.feed import Feed, Share
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.frameworks.keras import backend, probes
from hpcdl.frameworks.keras.callbacks import Callbacks
from hpcdl.spec.train import TrainSpec
from hpcdl.train import checkpoint, outputs
from hpcdl.train.checkpoint import Checkpoint, Position
from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.group import Group
from hpcdl.train.loop import LoopState, Training
from hpcdl.train.param_server.batch_dispatcher import SyncInterval
from hpcdl.train.param_server.coordinator_client import CoordinatorClient, Handover
from hpcdl.train.param_server.coordinator_state import NO_TALLY, Snapshot, add_tally
from hpcdl.train.param_server.rounds import Rounds
from hpcdl.train.strategies.base import Setting
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy
from hpcdl.train.strategies.table import ACROSS_GROUPS
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_VALIDATION_ROUNDS = 8
"""For each group: enough to even out their speeds."""


class GroupTraining(Training):
    strategy: ParameterServerStrategy

    def __init__(self, task: Task, group: Group, stop: StopRequest, coordinator: CoordinatorClient) -> None:
        self._coordinator, self._groups = coordinator, coordinator.cluster.groups
        self._is_chief = coordinator.has_chief
        self._sync_interval = self._lines_sent = 0
        self._epoch_has_begun = False
        """The training was taken up after `on_epoch_begin`, but before the epoch's first sync interval had ended."""
        xla = (
            None if coordinator.is_member else coordinator.chiefs_xla()
        )  # to time both ways again would delay the return
        super().__init__(task if xla is None else replace(task, spec=task.spec | {"xla": xla}), group, stop)
        self._spec = TrainSpec.model_validate(task.spec)

    def run(self) -> None:
        try:
            super().run()
        except Stopped:
            self._leave()
            raise
        self._leave()

    def take_up(self, handover: Handover) -> None:
        """Makes `run` go on from the chief's last snapshot, with the servers' weights as they are."""
        state = handover.state
        self._sync_interval, self._lines_sent = handover.sync_interval, len(handover.history)
        self._position, self._loop_state = (
            Position(*state["position"]),
            LoopState(**state["course"], history=handover.history),
        )
        self._epoch_has_begun = state["is_within_epoch"] and not self._position.step
        self.strategy.settle()
        self.strategy.restart()
        if self._coordinator.has_chief and not self._is_chief:
            self._become_chief(state, handover.arrays[len(handover.overwritten) :])
        self._callbacks.hooks |= set(state["hooks"])
        self._model.stop_training = self._loop_state.ended
        if handover.overwritten:
            self.strategy.settle_with_optimizer()
            self._assign(handover.overwritten, handover.arrays)
            self._publish(handover.overwritten)
        if handover.newcomers:
            self._welcome(handover.newcomers)

    def _store_snapshot(self, *, is_within_epoch: bool) -> None:
        if not self._coordinator.has_chief:
            return
        sums, history = self._rounds.metric_sums(), self._loop_state.history
        if not self._group.chief:
            return
        callbacks, arrays = self._callbacks.snapshot(with_start=True)
        state = {
            "position": self._position,
            "is_within_epoch": is_within_epoch,
            "course": {key: value for key, value in vars(self._loop_state).items() if key != "history"},
            "hooks": self._shared_hooks(),
            "xla": self.parts.replica.mode == "xla",
            "warnings": self.parts.warnings,
            "callbacks": callbacks,
            "only_for_epochs": self._spec.epochs if self._callbacks.know_the_length else None,
            "arrays": [[name, array.dtype.name, array.shape] for name, array in arrays.items()],
        }
        first, self._lines_sent = self._lines_sent, len(history)
        snapshot = Snapshot(
            sync_interval=self._sync_interval,
            admits=is_within_epoch,
            state=state,
            first_line=first,
            lines=history[first:],
        )
        self._coordinator.store_snapshot(
            snapshot, [sums, *(np.ravel(array).view(np.uint8) for array in arrays.values())]
        )

    def _become_chief(self, state: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
        spec, group, self._is_chief = self._spec, self._group, True
        fault_point("group.chief", rank=group.job_rank)
        log.info(
            "the chief was lost, so group %d takes over after %s", self._coordinator.number, self._describe_position()
        )
        self.strategy.become_chief()
        self._open_records()
        self.parts.warnings[:] = state["warnings"]
        self._callbacks = Callbacks(spec, self._model, self._state, group)
        self._callbacks.attach(spec.epochs, self._steps, resuming=True)
        if "on_train_begin" in self._callbacks.hooks:
            with probes.undone(self._state.everything()):
                self._callbacks.call("on_train_begin", {})
        self._callbacks.mark_start()
        self._rounds.hold_metrics(group.broadcast(arrays[0] if group.chief else None))
        found = None
        if group.chief:
            listed = zip(state["arrays"], arrays[1:], strict=True)
            theirs = {name: raw.view(dtype).reshape(shape) for (name, dtype, shape), raw in listed}
            self._callbacks.restore(state, theirs, "the lost chief's state")
            # The lost chief may have got further with the outputs than with its snapshots.
            shutil.rmtree(self._task.out / checkpoint.FOLDER, ignore_errors=True)
            (self._task.out / outputs.METRICS_FILE).unlink(missing_ok=True)
            outputs.append_metrics(self._task.out, self._loop_state.history)
            found = checkpoint.latest(self._folders, spec.epochs, lazily=True)
            self._saver.whole = [found[0]] if found else []
        self._saved_at = Position(*group.broadcast(found[1].position if found else Position()))

    def _welcome(self, newcomers: list[int]) -> None:
        self._send_to(newcomers)
        for number in newcomers:
            log.info("group %d has rejoined after %s", number, self._describe_position())

    def _send_to(self, newcomers: list[int]) -> None:
        """Gives them the chief's values of all that the servers do not have."""
        shared = self._state.shared
        numbers = [number for number, variable in enumerate(shared) if not self.strategy.serves(variable)]
        told = self._coordinator.welcome(self._values(numbers))
        if self._coordinator.number in newcomers:
            self._assign(numbers, told)
            self._state.broadcast([shared[number] for number in numbers])

    def _leave(self) -> None:
        self._coordinator.adjourn()
        self._rounds.close()
        self.strategy.servers.close()

    def _broadcast(self, value: Any) -> Any:
        return self._coordinator.broadcast(value)[0]

    def _start_strategy(self, setting: Setting) -> None:
        self._rounds = Rounds(self._coordinator, self._group, self._state, self._clock)
        self.strategy = ACROSS_GROUPS[self._spec.strategy](setting, self._coordinator)
        self.parts.warnings.extend(self.strategy.warnings)
        for warning in self.strategy.warnings:
            log.warning(warning)
        if self._coordinator.is_member:
            self._callbacks.hooks |= set(self._broadcast(self._shared_hooks()))
            self._publish(list(range(len(self._state.shared))))

    def _shared_hooks(self) -> list[str]:
        """Those for which all groups meet."""
        return [hook for hook in self._callbacks.hooks if "batch" not in hook]

    def _epoch(self, epoch: int) -> None:
        super()._epoch(epoch)
        fault_point("group.epoch", rank=self._group.job_rank, epoch=epoch + 1)
        self._store_snapshot(is_within_epoch=False)

    def _train(self, epoch: int) -> None:
        spec, every, rounds = self._spec, self._spec.checkpoint_every, self._rounds
        read = self.parts.feed.reader(self._batch_size, seed=spec.seed, epoch=epoch, shuffle=spec.shuffle)
        self._epoch_has_begun = False
        while (start := self._position.step) < self._steps and not self._model.stop_training:
            done = self._epochs.steps_before(epoch) + start
            pause_at = start + every - done % every if isinstance(every, int) else self._steps
            self._store_snapshot(is_within_epoch=True)
            self.strategy.go_on()
            seconds, samples = self._loop_state.seconds, self._loop_state.samples
            sync_interval = self._next_sync_interval(start, pause_at, self._steps, spec.round, spec.max_lead)
            for turn, shares in rounds.of(sync_interval, read):
                if turn.waited:
                    self.strategy.refresh()
                trained = sum(self._train_on(share, Position(epoch, step)) for step, share in shares)
                with self._clock.during("communication"):
                    staleness = self.strategy.exchange(turn)
                fault_point("group.pushed", rank=self._group.job_rank, epoch=epoch + 1)
                rounds.tally = {"samples": trained, "rounds": 1, "staleness": staleness, "lead": turn.lead}
            self._position = Position(epoch, rounds.reached)
            self._loop_state.seconds, self._loop_state.samples = seconds + rounds.seconds, samples
            self._note(rounds.tallies)
            self._model.stop_training = self._broadcast(bool(self._model.stop_training))
            if not self._model.stop_training:
                _, save, stop = self._agree(0.0, None)
                self._save_or_stop(save or (isinstance(every, int) and rounds.reached >= pause_at), stop)

    def _train_on(self, share: Share, position: Position) -> int:
        self._position = position
        save, stop = self._learn(self.parts.wiring.batch(share))
        self._rounds.wants_pause |= save or stop or bool(self._model.stop_training)
        return share.total

    def _next_sync_interval(
        self, start: int, pause_at: int, end: int, period: int, max_lead: int | None
    ) -> SyncInterval:
        self._broadcast(None)  # until all have come, some may be reading the servers' copy
        number, self._sync_interval = self._sync_interval, self._sync_interval + 1
        return SyncInterval(number=number, start=start, pause_at=pause_at, end=end, period=period, max_lead=max_lead)

    def _note(self, tallies: list[dict[str, int]]) -> None:
        loop_state = self._loop_state
        if len(loop_state.groups) != len(tallies):
            # Another number of groups began this epoch. What they did together goes to the first of these.
            earlier, loop_state.groups = loop_state.groups, [dict(NO_TALLY) for _ in tallies]
            for tally in earlier if tallies else ():
                add_tally(loop_state.groups[0], tally)
        for total, tally in zip(loop_state.groups, tallies, strict=True):
            add_tally(total, tally)
            loop_state.samples += tally["samples"]

    def _epoch_figures(self) -> dict[str, Any]:
        if not self._group.chief:
            return {}
        groups = self._loop_state.groups
        return super()._epoch_figures() | {
            "staleness_mean": sum(tally["staleness"] for tally in groups) / sum(tally["rounds"] for tally in groups),
            "staleness_max": max(tally["lead"] for tally in groups),
            "group_samples": [tally["samples"] for tally in groups],
        }

    def _validation_shares(self, feed: Feed) -> Iterator[tuple[int, Share]]:
        steps, fixed = feed.steps(self._batch_size), self._spec.max_lead == 0
        period = max(1, steps // (_VALIDATION_ROUNDS * self._groups))
        sync_interval = self._next_sync_interval(0, steps, steps, steps if fixed else period, 0 if fixed else None)
        for _, shares in self._rounds.of(sync_interval, feed.reader(self._batch_size, shuffle=False)):
            for step, share in shares:
                fault_point("group.validation", rank=self._group.job_rank, epoch=self._position.epoch + 1)
                yield step, share
                self._rounds.wants_pause |= bool(self._model.stop_evaluating)

    def _final_logs(self) -> dict[str, Any]:
        return dict(self._broadcast(super()._final_logs()))

    def _checkpoint_due(self, step: int | None) -> bool:
        return super()._checkpoint_due(None)  # a number of steps is the end of a sync interval

    def _agree(self, loss: float, step: int | None) -> tuple[float, bool, bool]:
        loss, save, stop = super()._agree(loss, step)
        if step is None:
            save, stop = self._broadcast([save, any(self._coordinator.gather(stop))])
        return loss, save, stop

    def _restore(self, found: tuple[Path, Checkpoint] | None) -> None:
        if self._coordinator.has_chief:
            super()._restore(found)
        seeds = np.array(self._broadcast(self._state.seeds().tolist()))
        if not self._coordinator.has_chief:
            self._state.seed_from(seeds)
        self._publish(list(range(len(self._state.shared))))

    def _notify(self, hook: str, *arguments: Any) -> None:
        if hook not in self._callbacks.hooks or (hook == "on_epoch_begin" and self._epoch_has_begun):
            return
        if "batch" in hook:
            self.strategy.fetch_optimizer(only_scalars=True)
            self._set_scalar_overrides(self._callbacks.call(hook, *arguments), hook)
            return
        self.strategy.settle_with_optimizer()
        before = self._views()
        digests = {number: _digest(value) for number, value in before.items()}
        if self._coordinator.has_chief:
            self._callbacks.call(hook, *arguments)
        changed = {n: before[n] for n, value in self._views().items() if _digest(value) != digests[n]}
        self._publish(self._note_overwritten(changed))

    def _note_overwritten(self, before: dict[int, np.ndarray]) -> list[int]:
        """The next chief would call this hook again, so it must find what this one found."""
        if before:
            self._coordinator.note_overwritten(before)
        return list(before)

    def _views(self) -> dict[int, np.ndarray]:
        shared = self._state.shared if self._group.chief else ()
        return {number: backend.view(backend.snapshot(variable)) for number, variable in enumerate(shared)}

    def _values(self, numbers: list[int]) -> list[np.ndarray]:
        return [np.asarray(self._state.shared[number].numpy()) for number in numbers if self._group.chief]

    def _assign(self, numbers: list[int], arrays: Sequence[np.ndarray]) -> None:
        """Does nothing on the ranks that have no arrays."""
        for number, array in zip(numbers, arrays, strict=False):
            variable = self._state.shared[number]
            variable.assign(array.reshape(variable.shape).copy())

    def _publish(self, changed: list[int]) -> None:
        """Gives the servers and all groups the chief's values of these shared variables, and its decision to stop."""
        shared = self._state.shared
        served = self._group.chief and self.strategy.put([shared[number] for number in changed])
        changed = [number for number in changed if not self.strategy.serves(shared[number])]
        news = [changed, served, bool(self._model.stop_training)]
        (changed, served, self._model.stop_training), told = self._coordinator.broadcast(news, self._values(changed))
        self._assign(changed, told)
        self._state.broadcast([shared[number] for number in changed])
        if served:
            self.strategy.restart()
        self.strategy.adopt()

    def _set_scalar_overrides(self, written: list[int], hook: str) -> None:
        shared = self._state.shared
        weights = {id(backend.storage(weight)) for weight in self._model.weights} if written else set()
        for number in written:
            if id(shared[number]) in weights or len(shared[number].shape):
                raise HpcdlError(
                    f"a callback assigned to {shared[number].name} in {hook}. While groups train apart, only single "
                    "numbers that are not weights can be set, such as the learning rate. Use a hook for epochs"
                )
            self._rounds.scalar_overrides[str(number)] = float(shared[number].numpy())
        if written and self._state.group.chief:
            self.strategy.put([shared[number] for number in written])


def _digest(value: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ravel(value).view(np.uint8).data)
