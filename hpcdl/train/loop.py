"""The loop that every strategy shares: Keras's `fit`, with ranks that agree on when to save and when to stop."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.data.feed import Feed, Share
from hpcdl.faults import fault_point
from hpcdl.frameworks.keras import backend, precision, scaling
from hpcdl.frameworks.keras.callbacks import Callbacks
from hpcdl.frameworks.keras.pipeline import prepare as pipeline
from hpcdl.frameworks.keras.prepare import prepare
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.spec.train import TrainSpec
from hpcdl.train import checkpoint, outputs, plain
from hpcdl.train.checkpoint import Checkpoint, Position
from hpcdl.train.clock import Clock
from hpcdl.train.control import Progress, Stopped, StopRequest
from hpcdl.train.epochs import Epochs
from hpcdl.train.failure import NotFinite
from hpcdl.train.group import Group
from hpcdl.train.saver import Saver
from hpcdl.train.strategies.base import Setting, Strategy
from hpcdl.train.strategies.sync import Sync
from hpcdl.train.task import Task

log = logging.getLogger(__name__)


@dataclass
class LoopState:
    """What a checkpoint holds of the loop itself."""

    history: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl. Only the leader's are complete."""
    seconds: float = 0.0
    """Spent on the steps of the unfinished epoch."""
    times: dict[str, float] = field(default_factory=dict)
    """The same by what they went to, as far as the clock has been read."""
    samples: int = 0
    ended: bool = False
    """A callback has stopped the training for good."""
    groups: list[dict[str, int]] = field(default_factory=list)
    """In a training across groups, what each has done in the unfinished epoch."""


class Training:
    """With one group. `across.loop` overrides what differs with several."""

    strategy: Strategy
    _groups = 1

    def __init__(self, task: Task, group: Group, stop: StopRequest) -> None:
        self._task, self._group, self._stop = task, group, stop
        self._spec = spec = TrainSpec.model_validate(task.spec)
        self._folders = [work / checkpoint.FOLDER for work in (task.work, *task.earlier)]
        found = checkpoint.latest(self._folders, spec.epochs, lazily=spec.stages > 1) if group.chief else None
        position, saved = self._broadcast([found[1].position, found[1].state] if found else [Position(), {}])
        self._saved_at = self._position = Position(*position)
        self._loop_state = LoopState(**saved.get("course", {}))

        if spec.stages > 1:
            parts = pipeline.prepare(spec, group, task, saved, self._groups)
        else:
            parts = prepare(spec, group, saved.get("xla") if spec.xla == "auto" else spec.xla, self._groups)
        self.parts = parts
        self._model, self._state = parts.replica.model, parts.state
        self._epochs, self._clock = Epochs(spec, len(parts.dataset)), Clock(group)
        self._callbacks = Callbacks(spec, self._model, parts.state, group)
        watched = any("batch" in hook for hook in self._callbacks.hooks)
        self._start_strategy(Setting(spec, parts.state.group, parts.replica, task.gpu_aware_mpi, watched))
        self._open_records()
        self._has_validated = False

        # Callbacks begin on the untrained model, as they did the first time, and only then is the state put back.
        self._callbacks.attach(spec.epochs, self._steps, resuming=bool(saved))
        self._notify("on_train_begin", {})
        self._callbacks.mark_start()
        if saved:
            self._restore(found)

    @property
    def _batch_size(self) -> int:
        return self._epochs.phase(self._position.epoch).size

    @property
    def _steps(self) -> int:
        """In the present epoch."""
        return self._epochs.phase(self._position.epoch).steps

    def run(self) -> None:
        epochs = self._spec.epochs
        while self._position.epoch < epochs and not self._loop_state.ended:
            self._epoch(self._position.epoch)
            if self._position.epoch < epochs and not self._loop_state.ended:
                self._save_or_stop(*self._agree(0.0, None)[1:])
        # Saved before the finishing touches, so that a longer training can go on from here.
        self._save()
        self._saver.wait()
        self.strategy.settle_with_optimizer()
        self.parts.replica.finalize()
        self.strategy.adopt()
        self._notify("on_train_end", outputs.metrics_of(self._loop_state.history[-1]))
        if self._group.chief:
            self._progress.expect("saving")
            self._saver.publish(self._task.out / checkpoint.FOLDER)
        with self._state.whole():
            if self._group.chief:
                outputs.write_trained(self._task.out, self._spec, self.parts, self._loop_state.history)

    def step(self, batch: Batch) -> None:
        save, stop = self._learn(batch)
        if not self._model.stop_training:
            self._save_or_stop(save, stop)

    def _broadcast(self, value: Any) -> Any:
        """The chief's plain value, on every rank."""
        return self._group.broadcast(value)

    def _open_records(self) -> None:
        task, spec = self._task, self._spec
        self._progress = Progress(task.progress if self._group.chief else None, self._epochs.steps_before(spec.epochs))
        self._saver = Saver(self._folders[0], spec.checkpoint_every, task.failure_interval, self._progress)

    def _start_strategy(self, setting: Setting) -> None:
        self.strategy = Sync(setting)
        self.strategy.adopt()

    def _learn(self, batch: Batch) -> tuple[bool, bool]:
        """One step. Returns whether a checkpoint is due, and whether a rank was told to stop."""
        epoch, step = self._position
        number = self._epochs.steps_before(epoch) + step + 1
        started, talked = time.perf_counter(), self._group.seconds
        fault_point("train.step", step=number, rank=self._group.job_rank)
        self._notify("on_train_batch_begin", step, {})
        loss, save, stop = self._agree(self.strategy.step(batch), number)
        if trouble := precision.failure(self._model.optimizer, loss):
            raise NotFinite(
                f"{trouble} in step {step + 1} of epoch {epoch + 1}. No checkpoint was overwritten. "
                "Look for NaN or unnormalized values in the data, or lower the learning rate"
            )
        self._position = Position(epoch, step + 1)
        if "on_train_batch_end" in self._callbacks.hooks:
            self._notify("on_train_batch_end", step, self._state.logs(final=False))
        self._loop_state.samples += batch.total
        seconds = time.perf_counter() - started
        self._loop_state.seconds += seconds
        self._clock.add_step(seconds, self._group.seconds - talked)
        self._progress.show(
            f"epoch {epoch + 1}/{self._spec.epochs} step {step + 1}/{self._steps} loss {loss:.4g}", number
        )
        return save, stop

    def _train(self, epoch: int) -> None:
        """The steps that are left of the epoch."""
        spec, asked = self._spec, time.perf_counter()
        for share in self.parts.feed.epoch(
            self._batch_size, seed=spec.seed, epoch=epoch, shuffle=spec.shuffle, start=self._position.step
        ):
            batch = self.parts.wiring.batch(share)
            seconds = time.perf_counter() - asked
            self._loop_state.seconds += seconds
            self._clock.add("data", seconds)
            self.step(batch)
            if self._model.stop_training:
                break
            asked = time.perf_counter()

    def _epoch(self, epoch: int) -> None:
        spec, loop_state = self._spec, self._loop_state
        if epoch and self._epochs.phase(epoch).first_epoch == epoch:
            self._callbacks.count_steps(self._steps)
            self._has_validated = False
            self._progress.expect("compiling")  # for the new size of batch
        if not self._position.step:
            self._model.reset_metrics()
            self._notify("on_epoch_begin", epoch, {})
        self._clock.take({})  # what validation has added
        self._train(epoch)
        trained, loop_state.times = time.perf_counter(), self._clock.take(loop_state.times)
        logs, settings = self._final_logs(), self._settings_in_use()
        if logs["loss"] == 0 and precision.has_only_overflowed(self._model):
            logs = dict.fromkeys(logs, math.nan)
        if self.parts.validation:
            logs |= {f"val_{name}": value for name, value in self._validate(self.parts.validation, epoch).items()}
        self._notify("on_epoch_end", epoch, logs)
        seconds = loop_state.seconds + time.perf_counter() - trained
        line = {"epoch": epoch + 1, **plain.finite(logs | settings), "seconds": round(seconds, 4)}
        line |= self._epoch_figures()
        self._loop_state = LoopState([*loop_state.history, line], ended=bool(self._model.stop_training))
        self._position = Position(epoch + 1, 0)
        if self._group.chief:
            text = outputs.describe(line, spec.epochs)
            log.info("%s (%.1f s)", text, seconds)
            self._progress.show(text, self._epochs.steps_before(epoch + 1), now=True)
            outputs.append_metrics(self._task.out, self._loop_state.history)
            self._stop.after_epoch(self._loop_state.history)

    def _settings_in_use(self) -> dict[str, Any]:
        """In the epoch's last update, before callbacks set those of the next."""
        self.strategy.fetch_optimizer(only_scalars=True)
        optimizer = self._model.optimizer
        rate, scale = scaling.last_rate(optimizer), precision.scale_of(optimizer)
        settings = {"learning_rate": rate, "batch_size": self._batch_size, "loss_scale": scale}
        return {name: value for name, value in settings.items() if value is not None}

    def _epoch_figures(self) -> dict[str, Any]:
        speed = self._loop_state.samples / self._loop_state.seconds
        figures = {"samples_per_second": round(speed, 2)}
        if self.parts.flop:
            figures["flop_per_second"] = round(speed * self.parts.flop)
        return figures | {f"{kind}_seconds": round(spent, 4) for kind, spent in self._loop_state.times.items()}

    def _final_logs(self) -> dict[str, Any]:
        return self._state.logs(final=True)

    def _validation_shares(self, feed: Feed) -> Iterator[tuple[int, Share]]:
        for step, share in enumerate(feed.epoch(self._batch_size, shuffle=False)):
            yield step, share
            if self._model.stop_evaluating:
                break

    def _validate(self, feed: Feed, epoch: int) -> dict[str, Any]:
        self.strategy.settle()
        if not self._has_validated:
            self._has_validated = True
            self._progress.expect("compiling")
        self._model.stop_evaluating = False
        self._notify("on_test_begin", {})
        self._model.reset_metrics()
        steps = feed.steps(self._batch_size)
        for step, share in self._validation_shares(feed):
            self._notify("on_test_batch_begin", step, {})
            self.parts.replica.evaluate(self.parts.wiring.batch(share))
            if "on_test_batch_end" in self._callbacks.hooks:
                self._notify("on_test_batch_end", step, self._state.logs(final=False))
            text = f"epoch {epoch + 1}/{self._spec.epochs} validation {step + 1}/{steps}"
            self._progress.show(text, self._epochs.steps_before(epoch + 1))
        logs = self._final_logs()
        if not math.isfinite(logs["loss"]):
            raise NotFinite(
                f"val_loss is {logs['loss']} after epoch {epoch + 1}. No checkpoint was overwritten. "
                "Look for NaN or unnormalized values in the val split, or lower the learning rate"
            )
        self._notify("on_test_end", logs)
        return logs

    def _notify(self, hook: str, *arguments: Any) -> None:
        if hook in self._callbacks.hooks:
            self.strategy.settle()
            self._callbacks.call(hook, *arguments)
            self.strategy.adopt()

    def _agree(self, loss: float, step: int | None) -> tuple[float, bool, bool]:
        """The batch's loss, whether the leader finds a checkpoint due, and whether any rank was told to stop."""
        due, asked = self._group.chief and self._checkpoint_due(step), self._stop.asked(leader=self._group.leads)
        loss, save, stop = self._group.sum([loss, due, asked])
        return loss, bool(save), bool(stop)

    def _checkpoint_due(self, step: int | None) -> bool:
        return self._saver.due(step)

    def _save_or_stop(self, save: bool, stop: bool) -> None:
        if save or stop:
            self._save()
        if stop:
            self._saver.wait()
            log.info("stopped as asked, with a checkpoint after %s", self._describe_position())
            raise Stopped

    def _save(self) -> None:
        if self._saved_at == self._position:
            return
        started, self._saved_at = time.perf_counter(), self._position
        gathered = self.strategy.gather()
        if self._position.step:
            self._loop_state.times = self._clock.take(self._loop_state.times)
        arrays = self._state.snapshot() | self._state.by_name(gathered) | self.strategy.snapshot()
        with self._state.whole():
            if not self._group.chief:
                return
            self._saver.wait()  # or there would be two copies
            arrays = {name: backend.detached(value) for name, value in arrays.items()}
            callbacks, their_arrays = self._callbacks.snapshot()
            state = {
                "course": asdict(self._loop_state),
                "callbacks": callbacks,
                "xla": self.parts.replica.mode == "xla",
                "cuts": self.parts.cuts,
                "only_for_epochs": self._spec.epochs if self._callbacks.know_the_length else None,
            }
            self._saver.save(Checkpoint(self._position, state, arrays | their_arrays), time.perf_counter() - started)
            if self.parts.cuts:
                self._saver.wait()  # a stage has no room for a second copy, so its variables are written as they are

    def _restore(self, found: tuple[Path, Checkpoint] | None) -> None:
        """Only the leader has `found`."""
        source, arrays = (str(found[0]), found[1].arrays) if found else ("", {})
        self._state.restore(
            {name: a for name, a in arrays.items() if not name.startswith(("callbacks/", "lag/"))}, source
        )
        self.strategy.restore({name: array for name, array in arrays.items() if name.startswith("lag/")})
        self.strategy.adopt()
        if found:
            self._callbacks.restore(found[1].state, arrays, source)
            self._saver.whole = [found[0]]
            log.info("resuming after %s, from %s", self._describe_position(), source)

    def _describe_position(self) -> str:
        epoch, step = self._position
        return f"step {step} of epoch {epoch + 1}" if step else f"epoch {epoch}"
