"""Estimates a model's floating-point operations from the shapes that its layers see.

Only products with kernels and attention scores count, as in published rates. A training step is taken as three forward
passes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals.layers import all_layers

layers = keras.layers
_BY_CHANNEL = (layers.DepthwiseConv1D, layers.DepthwiseConv2D, layers.SeparableConv1D, layers.SeparableConv2D)
_BY_OUTPUT = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D, *_BY_CHANNEL)
_BY_INPUT = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose, layers.RNN)
_KNOWN = (*_BY_OUTPUT, *_BY_INPUT, layers.EinsumDense, layers.MultiHeadAttention)
_FREE = (layers.Embedding, layers.LayerNormalization, layers.PReLU, layers.Normalization)


class FlopCount:
    """The operations of the layers that have been called so far."""

    def __init__(self, model: Any) -> None:
        self._model, self._forward = model, 0.0
        self._counted = {id(w) for layer in all_layers(model) if isinstance(layer, _FREE) for w in layer.weights}

    def per_trained_sample(self, rows: int) -> float | None:
        """The operations to train on one of the call's `rows`. None if the model has a matrix whose use is unknown."""
        known = all(id(weight) in self._counted for weight in self._model.weights if len(weight.shape) > 1)
        return 3 * self._forward / rows if known and self._forward else None

    def note(self, layer: Any, inputs: list[Any], outputs: list[Any]) -> None:
        if isinstance(layer, layers.MultiHeadAttention):
            queries, keys = _positions(inputs[0], -1), math.prod(inputs[min(1, len(inputs) - 1)].shape[1:-1])
            self._forward += 2 * queries * keys * layer.num_heads * (layer.key_dim + layer.value_dim)
        elif isinstance(layer, layers.EinsumDense):
            # Each of positions, inputs and outputs is a factor in the sizes of two of these three.
            self._forward += 2 * math.sqrt(math.prod(math.prod(t.shape) for t in (inputs[0], outputs[0], layer.kernel)))
            self._counted |= {id(weight) for weight in layer.weights}
        else:
            first = getattr(layer, "data_format", None) == "channels_first"
            channels = (2 if isinstance(layer, layers.RNN) else 1) if first else -1
            positions = _positions(inputs[0] if isinstance(layer, _BY_INPUT) else outputs[0], channels)
            self._forward += 2 * positions * sum(math.prod(w.shape) for w in layer.weights if w.name != "bias")
            self._counted |= {id(weight) for weight in layer.weights}


def _tensors(nest: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(nest) if keras.ops.is_tensor(item)]


def _positions(tensor: Any, channel_axis: int) -> int:
    return math.prod(tensor.shape) // max(1, tensor.shape[channel_axis])


@contextmanager
def counting(model: Any) -> Iterator[FlopCount]:
    """A block in which the operations of an eager call of the model are counted."""
    count, call, inside_rnn = FlopCount(model), keras.Layer.__call__, []

    def noting(layer: Any, *arguments: Any, **options: Any) -> Any:
        inside_rnn.append(isinstance(layer, layers.RNN))
        try:
            result = call(layer, *arguments, **options)
        finally:
            inside_rnn.pop()
        if isinstance(layer, _KNOWN) and not any(inside_rnn):
            inputs, outputs = _tensors([*arguments, *options.values()]), _tensors(result)
            if inputs and outputs and all(t.shape.is_fully_defined() and t.shape.rank for t in inputs + outputs):
                count.note(layer, inputs, outputs)
        return result

    keras.Layer.__call__ = noting
    try:
        yield count
    finally:
        keras.Layer.__call__ = call
