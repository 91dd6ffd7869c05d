"""Builds the user's model and its optimizer without memory for their variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals import guard, layers, meta_variables
from hpcdl.frameworks.keras.model import build_model, check_trainable
from hpcdl.frameworks.keras.pipeline import tracing
from hpcdl.frameworks.keras.pipeline.graph import Graph
from hpcdl.frameworks.keras.wiring import Wiring, explaining_shapes, fill, wire
from hpcdl.spec.train import TrainSpec


@dataclass(frozen=True)
class MetaModel:
    """A model whose weights and optimizer's variables are still pending, with its graph."""

    model: Any
    graph: Graph
    wiring: Wiring
    optimizer_copied_weights: bool


def build_meta(spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]], samples: Share) -> MetaModel:
    guard.check_training(spec)
    guard.check_pipeline()
    graphs = []

    def first_call(model: Any, inputs: Any, samples: Share) -> Any:
        x = fill(inputs, samples.arrays)
        graphs.append(graph := tracing.graph_of(model, x, spec.model))
        with explaining_shapes(inputs, samples):
            layers.check_shapes(graph.functional, keras.tree.map_structure(backend.as_tensor, x))
            graph.enter(x)
        return graph.arranged(graph.functional.outputs)

    with meta_variables.deferred() as pending:
        model = build_model(spec, shapes)
        check_trainable(model, spec.model, spec.stages)
        wiring = wire(model, spec, samples, first_call)
        if not model.trainable_weights:
            raise HpcdlError(f"{spec.model}: the model has no trainable weights")
        untouched = [stored for stored in map(backend.storage, model.weights) if meta_variables.is_pending(stored)]
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
    large = {id(backend.storage(variable)) for variable in (*model.weights, *model.optimizer.variables)}
    for stored in pending:
        if id(stored) not in large:
            meta_variables.fill(stored)
    return MetaModel(model, graphs[0], wiring, not all(map(meta_variables.is_pending, untouched)))
