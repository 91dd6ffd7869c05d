"""The model's own optimizer, on a server's pieces of the weights."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers, scaling
from hpcdl.frameworks.keras.backend import Mode, Tensor, Variable, keras
from hpcdl.frameworks.keras.flat import join, split
from hpcdl.frameworks.keras.internals import access, meta_variables
from hpcdl.frameworks.keras.model import build_model, check_trainable
from hpcdl.frameworks.keras.pipeline.building import build_meta
from hpcdl.frameworks.keras.wiring import wire
from hpcdl.spec.train import TrainSpec
from hpcdl.train.inputs import epoch_samples, samples_for_server
from hpcdl.train.learner import OPTIMIZER, WEIGHTS
from hpcdl.train.param_server.pushes import Span
from hpcdl.train.param_server.rpc import Malformed
from hpcdl.train.rates import momentum_groups

log = logging.getLogger(__name__)
ops = keras.ops


class KerasShardOptimizer:
    """The `ShardOptimizer` for a Keras model."""

    def __init__(self, spec: TrainSpec, groups: int) -> None:
        dataset, samples = samples_for_server(spec)
        if spec.stages > 1:
            model = build_meta(spec, dataset.shapes, samples).model
        else:
            model = build_model(spec, dataset.shapes)
            check_trainable(model, spec.model, 1)
            wire(model, spec, samples)
        scaling.tune(model.optimizer, spec, epoch_samples(spec, dataset), groups)
        self._model, self._momentum_groups = model, momentum_groups(spec, groups)
        self._mode: Mode = "eager" if model.run_eagerly else "xla" if spec.xla is True else "graph"
        self._optimizer = model.optimizer
        self._spans: list[list[Variable]] = []
        self._slots: dict[str, tuple[Variable, int, tuple[int, ...]]] = {}
        """This server's piece of each of the optimizer's variables, where it starts, and the shape of the whole."""

    def take_on(self, spans: Sequence[Span]) -> None:
        weights = self._model.weights
        numbers = {f"{WEIGHTS}{number}": number for number in range(len(weights))}
        if unknown := [piece.name for span in spans for piece in span.pieces if piece.name not in numbers]:
            raise Malformed(f"the model has no {unknown[0]}")
        pieces = {numbers[piece.name]: (piece.start, piece.stop) for span in spans for piece in span.pieces}
        trainable = {id(weight) for weight in self._model.trainable_variables}
        for number, (start, stop) in pieces.items():
            if id(weights[number]) not in trainable:
                raise Malformed(f"the model has no trainable weight {number}")
            if not start < stop <= math.prod(weights[number].shape):
                raise Malformed(f"weight {number} has no items {start} to {stop}")
        own = self._build(pieces)
        self._spans = [[own[numbers[piece.name]] for piece in span.pieces] for span in spans]
        self._types = [span.dtype for span in spans]
        if self._momentum_groups > 1 and (
            change := optimizers.correct_momentum(self._optimizer, self._momentum_groups)
        ):
            log.info("for %d groups, %s", self._momentum_groups, change)
        if self._mode == "xla":
            backend.start_xla()
        self._apply = backend.compiled(self._apply_gradients, self._mode)
        with access.watching(reads=True) as used:
            backend.trace(self._apply, [np.zeros(span.size, span.dtype) for span in spans])
        for variable in used.values():
            meta_variables.fill(variable)
        known = {id(backend.storage(variable)) for variable in (*own.values(), *self._optimizer.variables)}
        if foreign := [variable for key, variable in used.items() if key not in known]:
            raise HpcdlError(
                f"the optimizer reads {foreign[0].name}, a variable that is not its own, and a server's copy of it "
                "would never change. Let the callback assign to optimizer.learning_rate, or use local_sgd"
            )
        alone = optimizers.divisibility(self._optimizer) == "model"
        for number, slot in enumerate({id(v): v for v in self._optimizer.variables}.values()):
            if math.prod(slot.shape) and (alone or not len(slot.shape) or id(backend.storage(slot)) in used):
                meta_variables.fill(backend.storage(slot))
                cut = re.search(r"hpcdl_piece_(\d+)_", slot.path)
                start, whole = (pieces[int(cut[1])][0], weights[int(cut[1])]) if cut else (0, slot)
                self._slots[f"{OPTIMIZER}{number}"] = slot, start, tuple(whole.shape)

    def _build(self, pieces: dict[int, tuple[int, int]]) -> dict[int, Variable]:
        """Builds the optimizer so that its variables are in the order of the model's. Returns what it updates."""
        model, optimizer = self._model, self._optimizer
        own = dict(enumerate(model.weights))
        if optimizers.divisibility(optimizer) != "item":
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
            return own
        numbers, pairs = {id(weight): number for number, weight in own.items()}, []
        for whole in model.trainable_variables:
            number = numbers[id(whole)]
            start, stop = pieces.get(number, (0, 0))
            if stop - start != math.prod(whole.shape):
                own[number] = keras.Variable("zeros", (stop - start,), whole.dtype, name=f"hpcdl_piece_{number}")
            pairs.append((whole, own[number]))
        self._optimizer = optimizers.optimizer_copy(optimizer, pairs)
        return own

    def assign(self, values: Sequence[np.ndarray]) -> None:
        for variable, piece in self._split(values):
            variable.assign(piece)

    def apply(self, gradients: Sequence[np.ndarray], unused: Collection[str]) -> list[np.ndarray]:
        return [backend.view(tensor) for tensor in self._apply([*map(backend.handed_over, gradients)])]

    def scalars_for_groups(self) -> dict[str, float]:
        if not self._slots or (scale := optimizers.dynamic_scale(self._optimizer)) is None:
            return {}
        return {name: float(scale.numpy()) for name, (slot, *_) in self._slots.items() if slot is scale}

    def state(self, *, only_settings: bool) -> dict[str, tuple[int, tuple[int, ...], np.ndarray]]:
        return {
            name: (start, shape, np.asarray(slot.numpy()))
            for name, (slot, start, shape) in self._slots.items()
            if not (only_settings and shape)
        }

    def wanted(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
        slots = self._slots.items()
        return {name: (start, start + math.prod(slot.shape)) for name, (slot, start, _) in slots if name in shapes}

    def load_state(self, pieces: Mapping[str, np.ndarray]) -> None:
        forms = {name: (math.prod(slot.shape), slot.dtype) for name, (slot, *_) in self._slots.items()}
        if any(forms.get(name) != (piece.size, piece.dtype.name) for name, piece in pieces.items()):
            raise Malformed("its arrays do not fit the optimizer's variables")
        for name, piece in pieces.items():
            slot = self._slots[name][0]
            slot.assign(piece.reshape(slot.shape).copy())

    def _split(self, flats: Sequence[Tensor]) -> list[tuple[Variable, Tensor]]:
        spans = zip(self._spans, flats, strict=True)
        return [pair for variables, flat in spans for pair in zip(variables, split(flat, variables), strict=True)]

    def _apply_gradients(self, flats: list[Tensor]) -> list[Tensor]:
        variables, gradients = map(list, zip(*self._split(flats), strict=True))
        if (scale := optimizers.dynamic_scale(self._optimizer)) is not None:
            # Groups send true gradients, as their scale may be out of date, and the optimizer expects scaled ones.
            gradients = [gradient * ops.cast(scale, gradient.dtype) for gradient in gradients]
        self._optimizer.apply(gradients, variables)
        return [join(span, dtype) for span, dtype in zip(self._spans, self._types, strict=True)]
