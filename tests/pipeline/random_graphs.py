"""Compares the gradients of random graphs under random cuts with those of the uncut model."""

import random

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.pipeline.ends import PipelineEnds
from hpcdl.frameworks.keras.pipeline.graph import Graph
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.pipeline.segment import Segment
from hpcdl.frameworks.keras.pipeline.stage import Stage
from hpcdl.frameworks.keras.replica import Batch, Data
from hpcdl.frameworks.keras.wiring import Wiring

layers, ops = keras.layers, keras.ops
WIDTH = 3


def random_model(rng):
    inputs = [keras.Input((WIDTH,)) for _ in range(2)]
    tensors, reusable = [*inputs, layers.Dense(WIDTH)(inputs[0] + inputs[1])], []
    for _ in range(rng.randint(5, 9)):
        x, other = tensors[-1], rng.choice(tensors)
        kind = rng.choice(["dense", "dense", "nested", "reuse", "reuse", "add", "multiply", "halves", "stop", "gate"])
        if kind == "reuse" and reusable:
            made = rng.choice(reusable)(x) + other
        elif kind in ("add", "multiply"):
            made = (layers.Add if kind == "add" else layers.Multiply)()([x, other])
        elif kind == "halves":
            left, right = ops.split(ops.concatenate([other, x], -1), 2, axis=-1)
            tensors.append(left)
            made = right - left * 0.5
        elif kind == "stop":
            made = ops.stop_gradient(layers.Dense(WIDTH)(other)) + x
        elif kind == "gate":
            made = ops.where(other > 0, x, -x)
        else:
            penalty = rng.choice(
                [{}, {"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"}, {"trainable": False}]
            )
            dense = layers.Dense(WIDTH, "tanh", **penalty)
            reusable.append(keras.Sequential([dense, layers.Dense(WIDTH)]) if kind == "nested" else dense)
            made = reusable[-1](x)
        tensors.append(made)
    model = keras.Model(inputs, [layers.Identity()(rng.choice(tensors[2:-1])), tensors[-1]])
    model.compile("sgd", ["mse", "mae"])
    return model


def compare(group, seeds):
    """For each seed: the largest difference, the largest gradient, and whether a weight was used in two stages."""
    mesh, results = Mesh(group, group.size), []
    for seed in seeds:
        rng = random.Random(seed)
        keras.utils.set_random_seed(seed)
        model, rows, microbatches = random_model(rng), *rng.choice([(3, 1), (4, 2), (6, 6), (5, 3)])
        x, y = (list(np.random.normal(size=(2, rows, WIDTH)).astype("float32")) for _ in range(2))
        weights = np.random.uniform(size=rows).astype("float32")
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), weights)
        expected = dict(
            zip(map(id, model.trainable_weights), tape.gradient(loss, model.trainable_weights), strict=True)
        )

        graph = Graph(model, model)
        places = sorted(set(range(len(graph.calls))) - graph.obstacles().keys())
        cuts = [0, *sorted(rng.sample(places, group.size - 1)), len(graph.calls)]
        segment, ends = (
            Segment(graph, *cuts[mesh.stage :][:2]),
            PipelineEnds(graph, Wiring(["a", "b"], ["c", "d"], "w")),
        )
        stage = Stage(segment, ends, mesh, "graph", lambda batch, count=microbatches: batch.pieces(count))
        batch = Batch(Data(x, y, weights), rows, rows)
        stage.trace_training(batch)
        packed, part = stage.gradients(batch)
        found = stage.packing.unpack(packed.dense, packed.sparse)

        differences, sizes = [abs(group.sum(part) - float(loss))], [0.0]
        for variable, gradient in zip(stage.variables, found, strict=True):
            wanted = expected[id(variable)]
            assert (gradient is None) == (wanted is None), (seed, variable.path)
            if gradient is not None:
                differences.append(np.abs(gradient - backend.as_tensor(wanted)).max())
                sizes.append(np.abs(gradient).max())
        assert group.sum(len(found)) == len(expected)
        spans = map(graph.span, graph.weights)
        lent = any(first < cut <= last for first, last in spans for cut in cuts)
        results.append([*(max(group.all_gather(float(max(values)))) for values in (differences, sizes)), lent])
    return results
