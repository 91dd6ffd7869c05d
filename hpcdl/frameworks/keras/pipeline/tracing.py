"""Finds a model's graph. A subclassed model has none until its `call` is run on symbolic tensors."""

from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.internals import layers
from hpcdl.frameworks.keras.internals.layers import Node
from hpcdl.frameworks.keras.pipeline.graph import Graph


def graph_of(model: Any, x: Any, reference: str) -> Graph:
    """The graph of a model that takes inputs like `x`. It also builds a model that waits for its first call."""
    if (functional := layers.functional_of(model)) is not None:
        return Graph(model, functional)
    inputs = keras.tree.map_structure(lambda array: keras.Input(array.shape[1:], dtype=array.dtype.name), x)
    try:
        model(inputs)
        if (functional := layers.functional_of(model)) is not None:
            return Graph(model, functional)
        training, inference = (_trace(model, inputs, phase) for phase in (True, False))
        graph = Graph(model, training, _following(training, inference))
    except Exception as error:
        cause = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").strip().split("\n")[0].split(". ")[0]
        raise HpcdlError(
            f"partitions: {reference} cannot be cut, because the call of {type(model).__name__} cannot be traced as "
            f"a graph of layers: {cause.rstrip('.')}. Move that part into a layer, or write a functional model"
        ) from None
    return graph


def _trace(model: Any, inputs: Any, training: bool) -> Any:
    layers.clear_losses(model)
    outputs = model.call(inputs, training=training) if layers.takes_training(model) else model.call(inputs)
    if layers.added_losses(model):
        raise ValueError("it calls add_loss")
    return keras.Model(inputs, outputs, name="traced")


def _following(training: Any, inference: Any) -> frozenset[int]:
    """The ids of the nodes that are given the model's `training`. In all else the two graphs must be the same."""
    first, second = ([node for level in layers.levels(graph) for node in level] for graph in (training, inference))
    if any(tf.is_tensor(v) and not isinstance(v, keras.Variable) for node in first for v in layers.constants(node)):
        raise ValueError("it works out a tensor that does not depend on the inputs, which would stay as it is now")
    differing = [one for one, other in zip(first, second, strict=False) if _training(one) != _training(other)]
    if _describe(first, training) != _describe(second, inference) or not all(map(_training, differing)):
        raise ValueError("it does not make the same calls in training and in inference")
    return frozenset(map(id, differing))


def _training(node: Node) -> Any:
    return layers.arguments(node, node.input_tensors)[1].get("training")


def _describe(nodes: list[Node], graph: Any) -> list[Any]:
    made = [*graph.inputs, *(tensor for node in nodes for tensor in node.outputs)]
    numbers = {id(tensor): f"tensor {number}" for number, tensor in enumerate(made)}
    described: list[Any] = [[numbers[id(tensor)] for tensor in graph.outputs]]
    for node in nodes:
        args, kwargs = layers.arguments(node, [numbers[id(tensor)] for tensor in node.input_tensors])
        kwargs.pop("training", None)
        operation = node.operation
        settings = {name: value for name, value in vars(operation).items() if name[0] != "_" and name != "name"}
        kind = id(operation) if isinstance(operation, keras.Layer) else (type(operation), repr(settings))
        described.append((kind, [_plain(value) for value in keras.tree.flatten((args, kwargs))]))
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return id(value) if isinstance(value, keras.Variable) else repr(value)
