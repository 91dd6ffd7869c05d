"""Tries a step that the user wrote on a few samples, whole and shared, to see that sharing keeps its result."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hpcdl.frameworks.keras.backend import Variable, keras, tf
from hpcdl.frameworks.keras.internals import access, compiled, script_hooks
from hpcdl.frameworks.keras.internals.layers import all_layers, takes_training
from hpcdl.frameworks.keras.patching import wrapping
from hpcdl.frameworks.keras.script.batches import ScriptBatch, ScriptShare
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.sharing import SharedPass, StepVariables, Term

_HALF = 4
_SAME = 1e-4
"""Two passes whose gradients differ by more than this share are taken to draw random numbers."""
_ROUNDING, _ROUNDING_IN_16_BITS = 2e-3, 5e-2
_OVER_THE_BATCH = ("dice", "tversky", "circle")
_NOISES = ("normal", "uniform", "truncated_normal")
_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")

Perform = Callable[[ScriptShare, bool], tuple[SharedPass, Any]]
"""Runs the step eagerly and without its optimizers, on this rank alone or not. Gives the pass and its logs."""


@dataclass(frozen=True)
class _Outcome:
    gradients: np.ndarray
    logs: dict[str, float]
    terms: dict[Term, float]


def is_all_keras(model: Any) -> bool:
    """Whether the model has only Keras's own layers, losses and step, which are known to give a mean over samples."""
    config = [model.loss, *compiled.given_metrics(model)]
    layers = all_layers(model)
    parts = [
        *(getattr(model, name) for name in _STEP_METHODS),
        *layers,
        *(layer.activity_regularizer for layer in layers),
    ]
    return not any(isinstance(layer, keras.layers.Lambda) for layer in layers) and all(
        (part is None or isinstance(part, str) or getattr(part, "__module__", "").startswith("keras."))
        and not any(name in str(getattr(part, "name", part)).lower() for name in _OVER_THE_BATCH)
        for part in (*parts, *keras.tree.flatten(config))
    )


@contextmanager
def restoring(*, still: bool = False) -> Iterator[None]:
    """A block that runs eagerly, and whose writes to variables are taken back.

    If `still`, all samples get one fixed noise.

    Neither holds while it builds layers.
    """
    saved: dict[int, tuple[Variable, Any]] = {}
    building = 0

    def write(method: Callable[..., Any], variable: Variable, *arguments: Any, **options: Any) -> Any:
        if not building and id(variable) not in saved:
            saved[id(variable)] = variable, variable.numpy()
        return method(variable, *arguments, **options)

    def build(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal building
        building += 1
        try:
            return method(*arguments, **options)
        finally:
            building -= 1

    def draw(stateless: Callable[..., Any], function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if building:
            return function(*arguments, **options)
        given = inspect.signature(function).bind(*arguments, **options).arguments
        shape = tf.cast(given["shape"], "int32")
        return tf.broadcast_to(stateless(**{**given, "shape": shape[1:], "seed": [1, 2]}), shape)

    noises = [
        (tf.random, prefix + name, partial(draw, getattr(tf.random, f"stateless_{name}")))
        for name in (_NOISES if still else ())
        for prefix in ("", "stateless_")
    ]
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with access.intercepting(write, made_in_traces=True), wrapping((*script_hooks.LAYER_BUILD, build), *noises):
            yield
    finally:
        tf.config.run_functions_eagerly(was_eager)
        for variable, value in saved.values():
            variable.assign(value)


class EquivalenceCheck:
    """Compares a step on a few samples with the same step on two halves of them."""

    def __init__(self, perform: Perform, model: Any, known: StepVariables, ranks: Ranks) -> None:
        self._perform, self._known, self._ranks = perform, known, ranks
        types = {layer.compute_dtype for layer in all_layers(model)}
        self._rounding = _ROUNDING_IN_16_BITS if types & {"float16", "bfloat16"} else _ROUNDING

    def check(self, batch: ScriptBatch) -> None:
        """Warns, or refuses the script, if sharing changes the step's result. The ranks' weights must be equal."""
        ranks, half = self._ranks, min(_HALF, batch.rows // 2)
        if not half:
            return
        whole = batch.share(0, 2 * half, 2 * half)
        try:
            with restoring(still=True):
                first, again = self._try(whole), self._try(whole)
            halves = [self._try_once(batch.share(start, start + half, half)) for start in (0, half)]
        except Exception:
            # It may need a batch of a certain size, or a graph. If it is wrong, the real step will say so.
            first = None
        if ranks.meet("trying the step", flag=first is None).flagged or first is None:
            ranks.warn("the step could not be tried on a few samples, so it is unchecked that its loss is a mean")
            return
        self._known.summed_terms |= self._summed_terms(first, *halves)
        start = min(ranks.group.rank, 2) * half
        shared = self._try_once(batch.share(start, min(start + half, 2 * half), 2 * half), alone=False)
        self._judge(first, again, shared)

    def _judge(self, whole: _Outcome, again: _Outcome, shared: _Outcome) -> None:
        noise, error = _distance(whole.gradients, again.gradients), _distance(whole.gradients, shared.gradients)
        adds_up = error > 0.3 and noise < 0.05 and _distance(whole.gradients, 2 * shared.gradients) < 0.15
        differing = [name for name, value in whole.logs.items() if self._differ(value, shared.logs.get(name, value))]
        # Without gradients, only the logs can show randomness.
        is_random = noise > _SAME or (not whole.gradients.size and whole.logs != again.logs)
        adds_up, error, differing, is_random = self._ranks.group.broadcast((adds_up, error, differing, is_random))
        if adds_up:
            self._ranks.refuse(
                "its loss adds the samples of a batch up, in code of its own. Take their mean, or leave the sum to a "
                "Keras loss with reduction='sum'"
            )
        if is_random:
            if whole.gradients.size:
                self._ranks.warn("the step's gradient differs each time, so it is unchecked that its loss is a mean")
        elif error > self._rounding:
            self._ranks.warn(
                "the loss is not a mean over single samples. Each rank takes it over its own share of the batch, so "
                f"the result is not that of one process: in a trial, the gradient was off by {error:.1%}"
            )
        elif differing:
            self._ranks.warn(
                f"the logged {', '.join(differing)} cannot be put together from the ranks' shares of a batch, and "
                "will not be what one process logs"
            )

    def _summed_terms(self, whole: _Outcome, first: _Outcome, second: _Outcome) -> set[Term]:
        """The terms of `add_loss` that add their samples up.

        Such a term is twice the mean of its halves, even with noise.
        """
        summed = [
            term
            for term, value in whole.terms.items()
            if value and abs((first.terms.get(term, 0) + second.terms.get(term, 0)) / value - 1) < 0.2
        ]
        places = self._ranks.group.broadcast([place for place, term in enumerate(whole.terms) if term in summed])
        return {term for place, term in enumerate(whole.terms) if place in places}

    def _differ(self, one: float, other: float) -> bool:
        return abs(one - other) > self._rounding * max(abs(one), abs(other)) + 1e-6

    def _try_once(self, share: ScriptShare, *, alone: bool = True) -> _Outcome:
        with restoring(still=True):
            return self._try(share, alone=alone)

    def _try(self, share: ScriptShare, *, alone: bool = True) -> _Outcome:
        with wrapping((keras.Layer, "__call__", _in_inference)):
            done, logs = self._perform(share, alone)
        gradients = [np.ravel(tf.cast(tf.convert_to_tensor(gradient), "float32")) for gradient in done.gradients]
        logs = logs if isinstance(logs, dict) else {}
        return _Outcome(
            np.concatenate([np.zeros(0, np.float32), *gradients]),
            {name: float(value) for name, value in logs.items() if tf.is_tensor(value) and _is_scalar(value)},
            {term: float(tf.reduce_sum(value)) for term, value in done.terms.items()},
        )


def _is_scalar(tensor: Any) -> bool:
    return tensor.shape.rank == 0 and (tensor.dtype.is_floating or tensor.dtype.is_integer)


def _in_inference(call: Callable[..., Any], layer: Any, *arguments: Any, **options: Any) -> Any:
    """Calls Keras's own layers with training=False, since batch norm and dropout are known to differ on a share."""
    is_stock = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)
    if is_stock and takes_training(layer) and not any(isinstance(argument, bool) for argument in arguments):
        options["training"] = False
    return call(layer, *arguments, **options)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    size = float(np.linalg.norm(one))
    return float(np.linalg.norm(one - other)) / size if size and one.shape == other.shape else 0.0
