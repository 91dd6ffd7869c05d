"""Measures what each call of a graph costs. Calls that are alike are timed once, and no weight is allocated."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras, tf
from hpcdl.frameworks.keras.internals import layers
from hpcdl.frameworks.keras.pipeline.balance import Costs
from hpcdl.frameworks.keras.pipeline.graph import Call, Graph

_BYTES_PER_SECOND = 5e9
"""The assumed bandwidth between neighbouring stages, which mostly share a node."""
_LONG_ENOUGH = 1.0
_FEWEST_TURNS, _MOST_TURNS = 2, 9


class _Sample(NamedTuple):
    """Stands for a tensor. Only numbers that may be indices are kept, so most take no memory."""

    array: Any
    mask: Any

    @classmethod
    def of(cls, tensor: Tensor, mask: Tensor) -> "_Sample":
        if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
            tensor = np.broadcast_to(np.array(0.5, tensor.dtype.as_numpy_dtype), tensor.shape)
        return cls(tensor, mask)

    @property
    def kind(self) -> tuple:
        return tuple(self.array.shape), self.array.dtype.name, self.mask is None

    @property
    def bytes(self) -> int:
        return math.prod(size or 1 for size in self.array.shape) * tf.as_dtype(self.array.dtype).size


def size_of(variable: Variable) -> int:
    return math.prod(variable.shape) * tf.as_dtype(variable.dtype).size


def measure(graph: Graph, x: Any, copies: float) -> Costs:
    """Times the graph's calls on the micro-batch `x`. Training keeps `copies` times the size of a trainable weight."""
    samples = {n: _Sample.of(tensor, None) for n, tensor in zip(graph.inputs, graph.enter(x), strict=True)}
    nothing, zero = backend.compiled(lambda value: value + 1, "graph"), tf.zeros(1)
    calling = min(_time(nothing, zero)[0] for _ in range(_MOST_TURNS))
    timers: dict[Any, _Timer] = {}
    timer_of_call = []
    for call in graph.calls:
        given = [samples[tensor] for tensor in call.inputs]
        learning = [*(tensor in graph.learning for tensor in call.inputs), *map(graph.is_trainable, call.variables)]
        key = (_kind(call), *(sample.kind for sample in given), *learning)
        if key not in timers:
            timers[key] = _Timer(call, given, learning)
        timer_of_call.append(timers[key])
        samples.update(zip(call.outputs, timers[key].outputs, strict=True))
    # In turns, so that a slow moment of the machine does not fall on one part of the model.
    started = time.perf_counter()
    for turn in range(_MOST_TURNS):
        if turn < _FEWEST_TURNS or time.perf_counter() - started < _LONG_ENOUGH:
            for timer in timers.values():
                timer.run()
    seconds = [max(timer.seconds - calling, calling / 20) for timer in timer_of_call]

    state, changes = np.zeros(len(graph.calls)), np.zeros(len(graph.calls) + 2)
    spans = [(graph.made[tensor], last, samples[tensor].bytes) for tensor, last in graph.last_use.items()]
    for weight in graph.weights:
        state[graph.span(weight)[0]] += size_of(weight) * (copies if graph.is_trainable(weight) else 1)
        spans.append((*graph.span(weight), size_of(weight)))
    for first, last, size in spans:
        changes[first + 1] += size
        changes[last + 1] -= size
    cut_seconds = 2 * np.cumsum(changes)[:-1] / _BYTES_PER_SECOND
    cut_seconds[list(graph.obstacles())] = np.inf
    cut_seconds[[0, -1]] = 0
    activations = [sum(samples[tensor].bytes for tensor in call.outputs) for call in graph.calls]
    return Costs(np.array(seconds), state, np.array(activations), cut_seconds)


def _kind(call: Call) -> Any:
    try:
        settings = {name: value for name, value in call.operation.get_config().items() if name != "name"}
    except (AttributeError, NotImplementedError):
        return id(call)
    constants = [value.shape if hasattr(value, "shape") else value for value in layers.constants(call.node)]
    return type(call.operation), repr(settings), repr(constants)


class _Timer:
    """Keeps a call's shortest time. Its tensors are made anew for each run, so that only one call's take memory."""

    def __init__(self, call: Call, given: Sequence[_Sample], learning: Sequence[bool]) -> None:
        self._call, self._given, self._passes = call, given, _passes(call, learning)
        self.seconds = math.inf
        outputs, masks, _ = self.run()
        self.outputs = list(map(_Sample.of, outputs, masks))

    def run(self) -> tuple[list, list, list]:
        inputs = [backend.as_tensor(s.array) if isinstance(s.array, np.ndarray) else s.array for s in self._given]
        weights = [tf.cast(tf.fill(variable.shape, 0.01), variable.dtype) for variable in self._call.variables]
        seconds, results = _time(self._passes, inputs, [sample.mask for sample in self._given], weights)
        self.seconds = min(self.seconds, seconds)
        return results


def _passes(call: Call, learning: Sequence[bool]) -> Any:
    """Compiles one call's forward and backward pass, with the adding up of its weights' gradients."""

    def passes(inputs: list[Tensor], masks: list[Tensor], weights: list[Tensor]) -> tuple[list, list, list]:
        sources = [t for t, learns in zip([*inputs, *weights], learning, strict=True) if learns and t.dtype.is_floating]
        for tensor, mask in zip(inputs, masks, strict=True):
            if mask is not None:
                layers.set_mask(tensor, mask)
        scope = keras.StatelessScope(list(zip(call.variables, weights, strict=True)))
        with tf.GradientTape() as tape, scope, layers.calling(True) as context:
            tape.watch(sources)
            outputs = call.run(inputs, context, True)
        targets = [tensor for tensor in outputs if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating]
        gradients = tape.gradient(targets, sources, targets) if targets and sources else [None] * len(sources)
        sums = [
            gradient + source if any(source is w for w in weights) and isinstance(gradient, tf.Tensor) else gradient
            for gradient, source in zip(gradients, sources, strict=True)
        ]
        return outputs, [layers.get_mask(tensor) for tensor in outputs], sums

    return backend.compiled(passes, "graph")


def _time(function: Any, *arguments: Any) -> tuple[float, Any]:
    backend.wait_for_device()
    started = time.perf_counter()
    results = function(*arguments)
    backend.wait_for_device()
    return time.perf_counter() - started, results
