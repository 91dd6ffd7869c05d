"""The model's own optimizer, on a server's pieces of the weights."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.data.dataset import open_dataset
from hpcdl.data.feed import Feed
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers, precision, scaling
from hpcdl.frameworks.keras.backend import Mode, Tensor, Variable, keras
from hpcdl.frameworks.keras.internals import meta_variables
from hpcdl.frameworks.keras.model import build_model, check_trainable, data_folder, used_fields, wire
from hpcdl.frameworks.keras.pipeline.building import build_meta
from hpcdl.spec.train import TrainSpec
from hpcdl.train.param_server.layout import join, split
from hpcdl.train.param_server.pushes import Span
from hpcdl.train.param_server.rpc import Malformed

log = logging.getLogger(__name__)
ops = keras.ops


class Optimizing:
    def __init__(self, model: Any, xla: bool, momentum_groups: int = 1) -> None:
        """The momentum is corrected for `momentum_groups` that push in turn."""
        self._model, self._momentum_groups = model, momentum_groups
        self._mode: Mode = "eager" if model.run_eagerly else "xla" if xla else "graph"
        self._optimizer = model.optimizer
        self._spans: list[list[Variable]] = []
        self._slots: dict[int, tuple[Variable, int]] = {}
        """By number: this server's piece of an optimizer's variable, and where in the whole one it starts."""

    @classmethod
    def of(cls, spec: TrainSpec, groups: int) -> "Optimizing":
        dataset = open_dataset(data_folder(spec.data), "train")
        samples = next(Feed(dataset, used_fields(spec), 0, [0], spec.augment).epoch(3, shuffle=False))
        if spec.stages > 1:
            model = build_meta(spec, dataset.shapes, samples).model
        else:
            model = build_model(spec, dataset.shapes)
            check_trainable(model, spec.model, 1)
            wire(model, spec, samples)
        scaling.tune(model.optimizer, spec, len(dataset), groups)
        return cls(model, spec.xla is True, groups if spec.strategy == "hybrid" and spec.max_lead != 0 else 1)

    def take_on(self, spans: Sequence[Span]) -> None:
        weights = self._model.weights
        pieces = {number: (start, stop) for span in spans for number, start, stop in span.pieces}
        trainable = {id(weight) for weight in self._model.trainable_variables}
        for number, (start, stop) in pieces.items():
            if number >= len(weights) or id(weights[number]) not in trainable:
                raise Malformed(f"the model has no trainable weight {number}")
            if not start < stop <= math.prod(weights[number].shape):
                raise Malformed(f"weight {number} has no items {start} to {stop}")
        own = self._build(pieces)
        self._spans = [[own[number] for number, _, _ in span.pieces] for span in spans]
        self._types = [span.dtype for span in spans]
        if self._momentum_groups > 1 and (
            change := optimizers.correct_momentum(self._optimizer, self._momentum_groups)
        ):
            log.info("for %d groups, %s", self._momentum_groups, change)
        if self._mode == "xla":
            backend.start_xla()
        self._apply = backend.compiled(self._apply_gradients, self._mode)
        with backend.watching(reads=True) as used:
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
        for number, slot in enumerate(self._optimizer.variables):
            if math.prod(slot.shape) and (alone or not len(slot.shape) or id(backend.storage(slot)) in used):
                meta_variables.fill(backend.storage(slot))
                cut = re.search(r"hpcdl_piece_(\d+)_", slot.path)
                self._slots[number] = slot, pieces[int(cut[1])][0] if cut else 0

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
        self._optimizer = optimizers.twin(optimizer, pairs)
        return own

    def assign(self, values: Sequence[np.ndarray]) -> None:
        for variable, piece in self._split(values):
            variable.assign(piece)

    def apply(self, gradients: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The new values of the spans."""
        return [backend.view(tensor) for tensor in self._apply([*map(backend.handed_over, gradients)])]

    def loss_scale(self) -> float | None:
        return precision.scale_of(self._optimizer)

    def holdings(self) -> list[list[int]]:
        return [[number, start, start + math.prod(slot.shape)] for number, (slot, start) in self._slots.items()]

    def read_slots(self, numbers: list[int]) -> list[np.ndarray]:
        return [np.asarray(slot.numpy()) for slot in self._named(numbers)]

    def write_slots(self, numbers: list[int], arrays: Sequence[np.ndarray]) -> None:
        slots = self._named(numbers)
        if [(a.size, a.dtype.name) for a in arrays] != [(math.prod(slot.shape), slot.dtype) for slot in slots]:
            raise Malformed("its arrays do not fit the optimizer's variables")
        for slot, array in zip(slots, arrays, strict=True):
            slot.assign(array.reshape(slot.shape).copy())

    def _named(self, numbers: list[int]) -> list[Variable]:
        if not self._slots.keys() >= set(numbers):
            raise Malformed("it names a variable that this server does not hold")
        return [self._slots[number][0] for number in numbers]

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
