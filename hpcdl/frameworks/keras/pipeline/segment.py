"""The calls between two cuts, as a function from what crosses the first to what crosses the second.

All that a later stage needs passes through every stage between: activations and their masks, the targets, the sum of
the losses so far, and weights that are used on both sides. So gradients add up on their way back by themselves.
"""

from typing import Any

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.internals import layers, meta_variables
from hpcdl.frameworks.keras.pipeline.graph import Graph

ops = keras.ops
Crossing = dict[str, Tensor]
"""The tensors that cross a cut.

The keys are `tensor N`, `mask N`, `weight N`, `data N`, `loss` and `rows`, which has the rows and no columns.
"""


class Segment:
    """The calls of a graph from `start` to `stop`, and the weights that they own."""

    def __init__(self, graph: Graph, start: int, stop: int) -> None:
        self.graph, self._start, self._stop = graph, start, stop
        spans = {f"weight {n}": (weight, *graph.span(weight)) for n, weight in enumerate(graph.weights)}
        self.weights = [weight for weight, first, _ in spans.values() if start <= first < stop]
        self.trainable = [weight for weight in self.weights if graph.is_trainable(weight)]
        self._borrowed = {key: weight for key, (weight, first, last) in spans.items() if first < start <= last}
        self._lent = {key: weight for key, (weight, first, last) in spans.items() if first < stop <= last}
        self._leaving = graph.crossing(stop)

    def learns(self, key: str) -> bool:
        """Whether the gradient of an arriving tensor can reach a trainable weight."""
        kind, _, number = key.partition(" ")
        if kind == "tensor":
            return int(number) in self.graph.learning
        return kind == "loss" or (kind == "weight" and self.graph.is_trainable(self._borrowed[key]))

    def run(self, arrived: Crossing, phase: bool, training: bool | None) -> tuple[Crossing, bool | None]:
        """Runs the calls on what has arrived, and returns what leaves.

        `training` is `phase` unless an earlier layer was given its own. It is also returned, for the next stage.
        """
        graph, values = self.graph, unpack(arrived)
        layers.clear_losses(graph.model)
        borrowed = [(weight, arrived[key]) for key, weight in self._borrowed.items()]
        with meta_variables.substituting(borrowed), layers.calling(training) as context:
            for number in range(self._start, self._stop):
                call = graph.calls[number]
                outputs = call.run([values[tensor] for tensor in call.inputs], context, phase)
                values.update(zip(call.outputs, outputs, strict=True))
                for tensor in {tensor for tensor in call.inputs if graph.last_use[tensor] == number}:
                    del values[tensor]
            leaving = {key: backend.as_tensor(backend.storage(weight)) for key, weight in self._lent.items()}
        leaving |= pack({tensor: values[tensor] for tensor in self._leaving})
        leaving |= {key: tensor for key, tensor in arrived.items() if key.startswith(("data", "rows", "loss"))}
        losses = [*layers.added_losses(graph.model), *map(_penalty, self.trainable)]
        if losses := [_total(loss) for loss in [leaving.get("loss"), *losses] if loss is not None]:
            leaving["loss"] = ops.sum(losses)
        return leaving, context.training


def _penalty(weight: Variable) -> Tensor:
    return None if weight.regularizer is None else weight.regularizer(weight)


def _total(loss: Any) -> Tensor:
    return ops.sum(ops.cast(loss, keras.config.floatx()))


def pack(values: dict[int, Tensor]) -> Crossing:
    masks = {f"mask {number}": mask for number, value in values.items() if (mask := layers.get_mask(value)) is not None}
    return {f"tensor {number}": value for number, value in values.items()} | masks


def unpack(crossing: Crossing) -> dict[int, Tensor]:
    values = {int(key.split()[1]): tensor for key, tensor in crossing.items() if key.startswith("tensor")}
    for number, tensor in values.items():
        if (mask := crossing.get(f"mask {number}")) is not None:
            layers.set_mask(tensor, mask)
    return values
