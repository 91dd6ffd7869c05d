"""Patches Keras for a script: it shares the steps, resumes fits, and refuses what cannot run data-parallel."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.callbacks import HOOKS
from hpcdl.frameworks.keras.internals import access, script_hooks
from hpcdl.frameworks.keras.patching import wrap, wrap_everywhere
from hpcdl.frameworks.keras.script import batches
from hpcdl.frameworks.keras.script.exchange import Exchange
from hpcdl.frameworks.keras.script.files import Files
from hpcdl.frameworks.keras.script.fit import FitCall
from hpcdl.frameworks.keras.script.journal import Journal
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.sharing import SharedPass, StepVariables
from hpcdl.frameworks.keras.script.step import StepFunction

_OWN_LOOP = (
    "it updates weights in a training loop of its own, so every rank would train a copy. "
    "Move the loop's body into the model's train_step, and call fit"
)
Function = Callable[..., Any]


class Hook:
    """Installs the patches, and holds what they share."""

    def __init__(self, ranks: Ranks, files: Files, journal: Journal | None, seed: int) -> None:
        self._ranks, self._files, self._journal = ranks, files, journal
        self.has_shared_work = False
        self.last_trained: Any = None
        self._exchange = Exchange(ranks.group)
        self._known: weakref.WeakKeyDictionary[Any, StepVariables] = weakref.WeakKeyDictionary()
        self._metrics: weakref.WeakSet[Any] = weakref.WeakSet()
        self._differentiated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._fit: FitCall | None = None
        self._fits = 0
        self._epoch: Any = None
        """The iterator over the epoch or evaluation that is under way."""
        self._drawn = 0
        tf.random.set_seed(seed)
        self._share_steps()
        self._refuse_the_rest()
        self._save_once()

    def _share_steps(self) -> None:
        wrap(keras.Model, "fit", self._run_fit)
        wrap(keras.Model, "make_train_function", partial(self._make_function, "train_function"))
        wrap(keras.Model, "make_test_function", partial(self._make_function, "test_function"))
        wrap(keras.Metric, "__init__", self._note_metric)
        wrap(*script_hooks.EPOCH_START, self._note_epoch)
        for hook in HOOKS:
            wrap(keras.callbacks.CallbackList, hook, partial(self._dispatch, hook))
        wrap(keras.callbacks.ProgbarLogger, "set_params", _without_a_bar)

    def _refuse_the_rest(self) -> None:
        def refusing(reason: str) -> Function:
            return lambda *_, **__: self._ranks.refuse(reason)

        wrap(*script_hooks.OPTIMIZER_APPLY, self._apply)
        wrap(tf.GradientTape, "gradient", self._note_gradient)
        for kind in (*access.VARIABLE_KINDS, keras.Variable):
            for name in ("assign_sub", "assign_add"):
                wrap(kind, name, self._refuse_manual_update)
        wrap(tf.compat.v1.train.Optimizer, "apply_gradients", refusing(_OWN_LOOP))
        wrap(*script_hooks.STRATEGY_SCOPE, self._enter_strategy)
        wrap_everywhere(keras.config.set_backend, "keras", refusing("it changes the Keras backend"))

    def _save_once(self) -> None:
        files = self._files
        for name in ("save", "save_weights", "export"):
            wrap(keras.Model, name, partial(files.change, 1))
        wrap(keras.Model, "load_weights", partial(files.load, 1))
        for save in (keras.saving.save_model, keras.saving.save_weights):
            wrap_everywhere(save, "keras", partial(files.change, 1))
        wrap_everywhere(keras.saving.load_model, "keras", partial(files.load, 0))
        wrap_everywhere(keras.saving.load_weights, "keras", partial(files.load, 1))
        wrap_everywhere(keras.utils.get_file, "keras", files.leader_first)
        wrap(tf.saved_model, "save", partial(files.change, 1))
        for owner, name in ((tf.train.Checkpoint, "save"), script_hooks.CHECKPOINT_WRITE):
            wrap(owner, name, partial(files.change, 1))
        wrap(tf.io, "write_file", partial(files.change, 0))
        wrap(tf.data.Dataset, "save", partial(files.change, 1))
        wrap(tf.io.TFRecordWriter, "__init__", files.open_records)
        wrap(tf.data.TFRecordDataset, "__init__", files.after_leader)
        if not self._ranks.leads:
            wrap(tf.data.Dataset, "cache", _in_memory_only)
            wrap(tf.summary, "create_file_writer", lambda *_, **__: tf.summary.create_noop_writer())

    def _run_fit(self, fit: Function, model: Any, *arguments: Any, **options: Any) -> Any:
        self._ranks.meet("a call of fit")
        outer = self._fit
        # A fit inside a callback is not made again after a restart, so it can have no number.
        self._fits += outer is None
        self._fit = FitCall(model, self._fits, self._ranks, None if outer else self._journal)
        try:
            history = fit(model, *arguments, **options)
        finally:
            self._fit = outer
            if self._journal and not outer:
                self._journal.leave_fit()
        # What the last callbacks saved is whole from here on.
        self._ranks.meet("the end of fit")
        self.last_trained = self.last_trained if outer or not self._journal else model
        return history

    def _dispatch(self, hook: str, call: Function, callbacks: Any, *arguments: Any, **options: Any) -> None:
        def in_callback(*arguments: Any, **options: Any) -> None:
            with self._files.in_callback():
                call(*arguments, **options)

        if self._fit and callbacks.model is self._fit.model:
            self._fit.dispatch(hook, in_callback, callbacks, *arguments, **options)
        else:
            in_callback(callbacks, *arguments, **options)

    def _make_function(self, name: str, _: Function, model: Any, force: bool = False) -> Any:
        if force or getattr(model, name) is None:
            known = self._known.setdefault(model, StepVariables())
            step = StepFunction(model, known, self._exchange, self._ranks, training=name == "train_function")
            setattr(model, name, partial(self._execute, step))
        return getattr(model, name)

    def _execute(self, step: StepFunction, iterator: Iterator[Any]) -> Any:
        """Takes as many steps as Keras does in one execution."""
        self.has_shared_work = True
        logs = [self._take_step(step, iterator)]
        try:
            for _ in range(step.model.steps_per_execution - 1):
                logs[0] = self._take_step(step, iterator)
        except StopIteration:
            pass
        return logs[0]

    def _take_step(self, step: StepFunction, iterator: Iterator[Any]) -> Any:
        fit, journal = self._fit, self._journal
        is_fits = fit is not None and step.training and step.model is fit.model
        if fit and fit.replaying and not (is_fits and fit.step is not step):
            return self._skip(iterator)
        with self._files.in_callback():
            data = batches.draw(iterator)
        self._drawn += 1
        can_stop = bool(journal and is_fits and journal.should_stop_now())
        place = "a step of training" if step.training else "a step of evaluation"
        met = self._ranks.meet(place, batches.digest(data) if self._ranks.size > 1 else 0, flag=can_stop)
        if met.flagged and journal:
            journal.stop()
        if not met.alike:
            data = self._ranks.group.broadcast(data)
        if data is None:
            raise StopIteration
        batch = batches.ScriptBatch(data, self._ranks)
        if journal and step.training and not fit:
            self._ranks.warn("only fit saves checkpoints, so training by train_on_batch starts anew in each job")
        if journal and not step.has_run:
            journal.expect_compiling()
        with self._files.in_callback():
            step.prepare(batch, self._metrics)
            if fit and is_fits and fit.step is not step:
                fit.attach(step, batches.digest(data))
            if fit and fit.replaying:
                return {}
            logs = step.run(batch)
        if fit and is_fits:
            with self._files.unshared():
                fit.count(batch.rows)
        if journal:
            journal.show_batch()
        return logs

    def _skip(self, iterator: Iterator[Any]) -> dict[str, Any]:
        """Passes over a step that was done before a restart.

        Data is read only if the next epoch goes on where this one ends, or to learn the epoch's length.
        """
        epoch = self._epoch
        length = getattr(epoch, "hpcdl_length", None)
        if epoch.steps_per_epoch or not (length or epoch.data_adapter.num_batches):
            if batches.draw(iterator) is None:
                epoch.hpcdl_length = self._drawn
                raise StopIteration
        elif self._drawn == length:
            raise StopIteration
        elif not self._drawn:
            batches.draw(iterator)  # some datasets take their epoch's seed only now
        self._drawn += 1
        if self._journal:
            self._journal.show_batch()
        return {}

    def _note_epoch(self, enumerate_epoch: Function, epoch: Any) -> Any:
        self._epoch, self._drawn = epoch, 0
        return enumerate_epoch(epoch)

    def _note_metric(self, initialize: Function, metric: Any, *arguments: Any, **options: Any) -> None:
        initialize(metric, *arguments, **options)
        self._metrics.add(metric)

    def _apply(self, apply: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if SharedPass.current is None:
            self._ranks.refuse(_OWN_LOOP)
        return SharedPass.current.apply(apply, optimizer, grads, trainable_variables)

    def _note_gradient(
        self, gradient: Function, tape: Any, target: Any, sources: Any, *rest: Any, **options: Any
    ) -> Any:
        """Notes the variables that are differentiated outside a step. That is harmless until one is changed."""
        for source in tf.nest.flatten(sources) if SharedPass.current is None else ():
            if isinstance(source, keras.Variable):
                self._differentiated[id(backend.storage(source))] = backend.storage(source)
        return gradient(tape, target, sources, *rest, **options)

    def _refuse_manual_update(self, change: Function, variable: Any, *arguments: Any, **options: Any) -> Any:
        if (
            SharedPass.current is None
            and self._differentiated
            and id(backend.storage(variable)) in self._differentiated
        ):
            self._ranks.refuse(_OWN_LOOP)
        return change(variable, *arguments, **options)

    def _enter_strategy(self, scope: Function, strategy: Any) -> Any:
        if not script_hooks.is_default_strategy(strategy):
            self._ranks.refuse(f"it shares its batches by itself, with tf.distribute's {type(strategy).__name__}")
        return scope(strategy)


def _in_memory_only(cache: Function, dataset: Any, filename: str = "", **options: Any) -> Any:
    """Leaves out a dataset's cache file, which the leader locks as it writes it."""
    return dataset if filename else cache(dataset, **options)


def _without_a_bar(set_params: Function, logger: Any, params: dict[str, Any]) -> None:
    """Turns a progress bar into a line for each epoch. Through the launcher, each redrawing would be a line."""
    set_params(logger, {**params, "verbose": 2 if params["verbose"] else 0})
