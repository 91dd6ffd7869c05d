"""The one training loop: epochs, validation and checkpoints, with ranks that agree on when to save and to stop."""

import logging
import math
import time
from dataclasses import asdict
from typing import Any

from hpcdl.data.feed import Feed
from hpcdl.faults import fault_point
from hpcdl.train import checkpoint, early_stopping, outputs, plain
from hpcdl.train.batches import AllBatches, BatchSource
from hpcdl.train.checkpoint import Checkpoint, Position
from hpcdl.train.checkpoint_arrays import OwnRows
from hpcdl.train.context import CHIEFS_ARRAYS, Context, LoopState
from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.failure import NotFinite
from hpcdl.train.framework import Framework
from hpcdl.train.learner import WEIGHTS, LoadedBatch, Setup
from hpcdl.train.strategies.base import Strategy
from hpcdl.train.strategies.sync import Sync

log = logging.getLogger(__name__)

_SMALLEST_LOSS_SCALE = 2.0**-24


class Training:
    """One rank's training loop. `batches` gives it the data, and `strategy` makes the updates."""

    def __init__(self, context: Context, batches: BatchSource, strategy: Strategy, stop: StopRequest) -> None:
        self.context, self.batches, self.strategy, self._stop = context, batches, strategy, stop
        self._spec, self._group, self._learner = context.spec, context.group, context.learner
        self._callbacks = context.learner.callbacks
        self._has_validated, self._met_at = False, context.steps_done
        log.info("training on %s", self._learner.device)
        for warning in self._learner.warnings:
            log.warning(warning)

        # Callbacks begin on the untrained model, as they did the first time, and only then is the state put back.
        self._callbacks.attach(self._spec.epochs, context.steps, resuming=context.resumes)
        self._notify("on_train_begin", {})
        self._callbacks.mark_start()
        if context.resumes:
            self._restore()

    @classmethod
    def in_one_group(cls, framework: Framework, setup: Setup, stop: StopRequest) -> "Training":
        """The training of ranks that all sum their gradients, as under `sync`."""
        context = Context(framework, setup, setup.group.broadcast)
        return cls(context, AllBatches(context), Sync(context), stop)

    def run(self) -> None:
        """Trains the remaining epochs and writes the model. Raises Stopped, after a checkpoint, if told to stop."""
        context = self.context
        while self._has_epochs_left:
            self._epoch(context.position.epoch)
            if self._has_epochs_left:
                self._save_or_stop(context.steps_done)
        # Saved before the finishing touches, so that a longer training can go on from here.
        self._save()
        context.saver.wait()
        self.strategy.settle(with_optimizer=True)
        self._learner.finalize()
        self._notify("on_train_end", outputs.metrics_of(context.loop.history[-1]))
        if "on_train_end" in self._callbacks.hooks:
            self._check_weights("in on_train_end")
        if self._group.chief:
            context.progress.expect("saving")
            context.saver.publish(context.task.out / checkpoint.FOLDER)
        with self._learner.variables.whole():
            if context.saves:
                outputs.write_trained(context)

    def step(self, batch: LoadedBatch) -> None:
        """Trains on one batch, and pauses the source of batches if a checkpoint or a stop is due."""
        context = self.context
        (epoch, step), number = context.position, context.steps_done + 1
        started, talked = time.perf_counter(), self._group.seconds
        fault_point("train.step", step=number, rank=self._group.job_rank)
        self._notify("on_train_batch_begin", step, {})
        own_loss = self.strategy.step(batch)
        context.position = Position(epoch, step + 1)
        loss, *wishes = self._group.sum([own_loss, *self._wishes(self._met_at)])
        if trouble := divergence(loss, self._learner.loss_scale):
            raise NotFinite(
                f"{trouble} in step {step + 1} of epoch {epoch + 1}. No checkpoint was overwritten. "
                "Look for NaN or unnormalized values in the data, or lower the learning rate"
            )
        if "on_train_batch_end" in self._callbacks.hooks:
            self._notify("on_train_batch_end", step, self._learner.metrics(final=False))
        if any(wishes) or self._callbacks.stop_training:
            self.batches.pause()
        seconds = time.perf_counter() - started
        context.loop.samples += batch.total
        context.loop.seconds += seconds
        context.clock.add_step(seconds, self._group.seconds - talked)
        text = f"epoch {epoch + 1}/{self._spec.epochs} step {step + 1}/{context.steps} loss {loss:.4g}"
        context.progress.show(text, number)

    @property
    def _has_epochs_left(self) -> bool:
        return self.context.position.epoch < self._spec.epochs and not self.context.loop.ended

    def _epoch(self, epoch: int) -> None:
        context, learner = self.context, self._learner
        if epoch and context.epochs.phase(epoch).first_epoch == epoch:
            self._callbacks.count_steps(context.steps)
            self._has_validated = False
            context.progress.expect("compiling")  # for the new size of batch or length of rollout
        learner.begin(context.position, training=True)
        if not context.position.step:
            self._notify("on_epoch_begin", epoch, {})
        context.clock.take({})  # what validation has added
        while context.position.step < context.steps and not self._callbacks.stop_training:
            self._met_at = context.steps_done
            for batch in self.batches.training():
                self.step(batch)
            if not self._callbacks.stop_training:
                self._save_or_stop(self._met_at)
        trained, context.loop.times = time.perf_counter(), context.clock.take(context.loop.times)
        logs, settings = self._final_metrics(), self._settings_in_use()
        if learner.data.validation:
            logs |= self._validate(learner.data.validation, epoch)
        self._notify("on_epoch_end", epoch, logs)
        seconds = context.loop.seconds + time.perf_counter() - trained
        line = {"epoch": epoch + 1, **plain.finite(logs | settings), "seconds": round(seconds, 4)}
        history = [*context.loop.history, line | (self._epoch_figures() if self._group.chief else {})]
        is_over = self._keep_the_best(history)
        context.loop = LoopState(history, ended=is_over or bool(self._callbacks.stop_training))
        context.position = Position(epoch + 1, 0)
        if self._group.chief:
            text = outputs.describe(line, self._spec.epochs)
            log.info("%s (%.1f s)", text, seconds)
            context.progress.show(text, context.steps_done, now=True)
            outputs.append_metrics(context.task.out, history)
            if not context.loop.ended:  # or a search might prune a trial that is complete
                self._stop.after_epoch(history)
        self.strategy.end_epoch()

    def _final_metrics(self) -> dict[str, Any]:
        return dict(self.strategy.from_chief(self._learner.metrics(final=True)))

    def _settings_in_use(self) -> dict[str, Any]:
        """The learning rate and the like of the epoch's last update, before callbacks set those of the next."""
        self.strategy.fetch_optimizer(only_settings=True)
        rate, scale = self._learner.learning_rate(), self._learner.loss_scale
        settings = {"learning_rate": rate, "batch_size": self.context.batch_size, "loss_scale": scale}
        settings["rollout"] = self.context.rollout if self._spec.rolls_out else None
        return {name: value for name, value in settings.items() if value is not None}

    def _epoch_figures(self) -> dict[str, Any]:
        loop = self.context.loop
        speed = loop.samples / loop.seconds
        figures = {"samples_per_second": round(speed, 2)}
        if self._learner.flop:
            figures["flop_per_second"] = round(speed * self._learner.flop * self.context.rollout)
        figures |= {f"{kind}_seconds": round(spent, 4) for kind, spent in loop.times.items()}
        return figures | self.batches.figures()

    def _validate(self, feed: Feed, epoch: int) -> dict[str, Any]:
        context, learner = self.context, self._learner
        self.strategy.settle()
        if not self._has_validated:
            self._has_validated = True
            context.progress.expect("compiling")
        self._callbacks.stop_evaluating = False
        self._notify("on_test_begin", {})
        learner.begin(Position(epoch), training=False)
        steps = feed.steps(context.batch_size)
        for step, batch in self.batches.validation(feed):
            self._notify("on_test_batch_begin", step, {})
            learner.evaluate(batch, Position(epoch, step))
            if "on_test_batch_end" in self._callbacks.hooks:
                self._notify("on_test_batch_end", step, _without_val(learner.metrics(final=False)))
            if self._callbacks.stop_evaluating:
                self.batches.pause()
            text = f"epoch {epoch + 1}/{self._spec.epochs} validation {step + 1}/{steps}"
            context.progress.show(text, context.epochs.steps_before(epoch + 1))
        logs = self._final_metrics()
        if not math.isfinite(logs.get("val_loss", 0)):
            raise NotFinite(
                f"val_loss is {logs['val_loss']} after epoch {epoch + 1}. No checkpoint was overwritten. "
                "Look for NaN or unnormalized values in the val split, or lower the learning rate"
            )
        if "on_test_end" not in self._callbacks.hooks:
            return logs
        self._notify("on_test_end", seen := _without_val(logs))
        return {f"val_{name}": value for name, value in seen.items()}  # with what the callbacks have added

    def _keep_the_best(self, history: list[dict[str, Any]]) -> bool:
        """Under `early_stopping`, notes the weights of a best epoch. Returns whether the training is over."""
        spec, variables, chief = self._spec.early_stopping, self._learner.variables, self._group.chief
        if not spec:
            return False
        best = self.strategy.from_chief(early_stopping.best_epoch(spec, history) if chief else None)
        if best == len(history):
            self.strategy.settle()
            with variables.whole():
                if self.context.saves:
                    self.context.best_weights = variables.read(n for n in variables.shapes() if n.startswith(WEIGHTS))
        # A rollout that is still to grow gets its chance.
        if is_over := len(history) - max(best, max(self._spec.rollouts) - 1) >= spec.patience:
            log.info("%s has not improved for %d epochs, so the training ends", spec.metric, spec.patience)
        return bool(is_over)

    def _check_weights(self, when: str) -> None:
        """Refuses weights that are not finite. It reads one at a time, as a pipeline's leader has no room for all."""
        variables = self._learner.variables
        with variables.whole():
            for name in variables.shapes() if self.context.saves else ():
                if name.startswith(WEIGHTS):
                    self.context.saver.refuse_flawed(name, variables.read([name])[name], when)

    def _notify(self, hook: str, *arguments: Any) -> None:
        if hook in self._callbacks.hooks:
            self.strategy.call(hook, *arguments)

    def _wishes(self, since: int) -> tuple[bool, bool]:
        """Whether this rank finds a checkpoint due after the steps from `since` on, and whether it was told to stop."""
        due = self._group.chief and self.context.saver.due(since, self.context.steps_done)
        return due, self._stop.asked(leader=self._group.leads)

    def _save_or_stop(self, since: int) -> None:
        """Saves a checkpoint if any rank finds one due or was told to stop. In the latter case it raises Stopped."""
        save, stop = self.strategy.agree(*map(bool, self._group.sum(self._wishes(since))))
        if save or stop:
            self._save()
        if stop:
            self.context.saver.wait()
            log.info("stopped as asked, with a checkpoint after %s", self.context.describe_position())
            raise Stopped

    def _save(self) -> None:
        context, learner = self.context, self._learner
        if context.saved_at == context.position:
            return
        started, context.saved_at = time.perf_counter(), context.position
        self.strategy.settle(with_optimizer=True)
        if context.position.step:
            context.loop.times = context.clock.take(context.loop.times)
        if not self.strategy.has_chief:
            return
        context.saver.wait()  # or there would be two copies
        arrays = learner.state_dict()
        with learner.variables.whole():
            state, chiefs_arrays = context.chiefs_state() if context.saves else ({}, {})
            arrays = arrays | chiefs_arrays
            rows = {name: arrays.pop(name) for name in list(arrays) if isinstance(arrays[name], OwnRows)}
            parts = context.saver.save_parts(context.position, rows, self._group) if rows else None
            if self._group.chief:
                state |= {"course": asdict(context.loop), **learner.choices}
                context.saver.save(Checkpoint(context.position, state, arrays), time.perf_counter() - started, parts)
                if self._spec.stages > 1:
                    context.saver.wait()  # a stage has no room for a copy, so its variables are written as they are

    def _restore(self) -> None:
        context = self.context
        found, context.found = context.found, None
        source, arrays = (str(found[0]), found[1].arrays) if found else ("", {})
        if self.strategy.has_chief:
            self._learner.load_state_dict({n: a for n, a in arrays.items() if not n.startswith(CHIEFS_ARRAYS)}, source)
        if found:
            context.restore_chiefs_state(found[1].state, arrays, source)
            context.saver.whole = [found[0]]
            log.info("resuming after %s, from %s", context.describe_position(), source)
        self.strategy.after_restore()


def _without_val(logs: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("val_"): value for name, value in logs.items()}


def divergence(loss: float, scale: float | None) -> str | None:
    """Says how a training has diverged, judging by a step's loss and loss `scale`. None if it has not.

    Under loss scaling an overflow now and then is normal. Each halves the scale, so only a tiny scale shows divergence.
    """
    if not math.isfinite(loss) and (scale is None or scale < 1):
        return f"the loss is {loss}"
    is_hopeless = scale is not None and scale < _SMALLEST_LOSS_SCALE
    return "the gradients are not finite at any loss scale" if is_hopeless else None
