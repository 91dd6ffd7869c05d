"""The two ends of a pipeline: a batch becomes what the first stage takes, and the last one's results a loss."""

from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, keras
from hpcdl.frameworks.keras.internals import compiled, layers
from hpcdl.frameworks.keras.pipeline import segment
from hpcdl.frameworks.keras.pipeline.graph import Graph
from hpcdl.frameworks.keras.pipeline.segment import Crossing, Segment
from hpcdl.frameworks.keras.replica import Data, Replica, compute_loss, update_metrics
from hpcdl.frameworks.keras.wiring import Wiring


class PipelineEnds:
    """Prepares the first stage's input, and works out the loss from the last stage's output.

    Only the first stage reads data. The targets travel with the inputs, so they always belong to them.
    """

    def __init__(self, graph: Graph, wiring: Wiring) -> None:
        self._graph, self._model = graph, graph.model
        hooks = ("compute_loss", "compute_metrics")
        sees_inputs = any(getattr(type(self._model), name) is not getattr(keras.Model, name) for name in hooks)
        self._fields = Data(wiring.inputs if sees_inputs else None, wiring.targets, wiring.weights, wiring.masks)

    def start(self, data: Any) -> Crossing:
        inputs = self._graph.enter(data[0])
        sent = keras.tree.flatten((None if self._fields[0] is None else data[0], *data[1:]))
        crossing = {f"data {number}": tensor for number, tensor in enumerate(sent) if tensor is not None}
        crossing["rows"] = keras.ops.zeros((inputs[0].shape[0], 0))
        return crossing | segment.pack(dict(zip(self._graph.inputs, inputs, strict=True)))

    def loss(self, final: Crossing, training: bool) -> Tensor:
        if "loss" not in final and self._model.loss is None and self._fields[0] is None:
            raise HpcdlError("the model has no loss: give one to compile, or use add_loss")
        with layers.having_losses(self._model, [final["loss"]] if "loss" in final else []):
            return compute_loss(self._model, self._data(final), self.outputs(final), training)

    def update_metrics(self, final: Crossing, loss: Tensor) -> None:
        compiled.track_loss(self._model, loss, final["rows"].shape[0])
        update_metrics(self._model, self._data(final), self.outputs(final))

    def outputs(self, final: Crossing) -> Any:
        values = segment.unpack(final)
        return self._graph.arranged([values[number] for number in self._graph.outputs])

    def _data(self, final: Crossing) -> Data:
        count = len(keras.tree.flatten(self._fields))
        return keras.tree.pack_sequence_as(self._fields, [final.get(f"data {number}") for number in range(count)])


class UncutModel(Replica):
    """The whole model on one rank, for trials on a few samples. It holds one layer's weights at a time."""

    def __init__(self, graph: Graph, ends: PipelineEnds) -> None:
        super().__init__(graph.model, "eager", lambda own: own)
        self.variables = []
        self._ends, self._all = ends, Segment(graph, 0, len(graph.calls))
        self.final: Crossing = {}
        """What left the last layer in the latest call."""

    def _forward(self, data: Any, training: bool) -> tuple[Tensor, Tensor]:
        data = keras.tree.map_structure(backend.as_tensor, data)
        self.final, _ = self._all.run(self._ends.start(data), training, training)
        return self._ends.outputs(self.final), self._ends.loss(self.final, training)
