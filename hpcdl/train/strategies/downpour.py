"""Downpour (Dean et al. 2012): a group sends each batch's gradients, and the servers run the optimizer."""

import math
from collections.abc import Sequence

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.strategies.base import Setting
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy


class Downpour(ParameterServerStrategy):
    weight_rule, statistics_rule = "optimizer", "decay"

    def __init__(self, setting: Setting, coordinator: CoordinatorClient) -> None:
        packing = setting.replica.packing
        if both := [v for v in packing.with_gradients if any(v is written for written in packing.statistics)]:
            raise HpcdlError(
                f"a layer assigns to its trainable weight {both[0].path}, as spectral normalization does, and under "
                f"{setting.spec.strategy} only the servers change those. Use sync, local_sgd or easgd"
            )
        super().__init__(setting, coordinator)
        optimizer = self._model.optimizer
        self._slots = dict(enumerate(map(backend.storage, optimizer.variables)))
        self._large_slots = {id(slot) for slot in self._slots.values() if len(slot.shape)}
        self._scale = optimizers.dynamic_scale(optimizer)
        self._decay = self._decays()
        self._fuse = backend.compiled(self._fuse_gradients, "graph")
        self._outgoing: list[Tensor] = []
        self._fetched = True
        self._lagging: tuple[int, int] | None = None
        if (setting.spec.servers or 1) > 1 and self._divisibility() == "model":
            self.warnings.append(f"this {type(optimizer).__name__} needs all weights at once, so one server has them")

    def step(self, batch: Batch) -> float:
        gradients, loss = self._replica.gradients(batch)
        summed = self._reduction.sum(gradients)
        self._samples, self._fetched = batch.total, False
        if self._setting.spec.gradient_lag:
            now = (self._samples, self._seen)
            (self._samples, self._seen), self._lagging = self._lagging or now, now
        if self._setting.group.leads:
            self._outgoing = self._fuse(summed.dense, summed.sparse)
        return loss

    def _exchange(self, turn: Turn) -> None:
        outgoing, self._outgoing = [backend.view(tensor) for tensor in self._outgoing], []
        for place, values in enumerate(outgoing):
            if place in self._decay:
                # What the batch added to a moving average, so that no group undoes what the others have added.
                outgoing[place] = values - self._decay[place] * self._received[place]
            elif self._setting.spec.gradient_compression != "none":
                outgoing[place] = values.astype(self._setting.spec.gradient_compression)
        self._take(self.servers.push(outgoing, together=turn.together, weight=self._samples, share=1 / self._groups))

    def become_chief(self) -> None:
        super().become_chief()
        self._fetched = False

    def go_on(self) -> None:
        super().go_on()
        self._fetched = False

    def fetch_optimizer(self, *, only_scalars: bool = False) -> None:
        if not self._fetched:
            self.servers.get_slots({n: v for n, v in self._slots.items() if not (only_scalars and len(v.shape))})
            self._replica.share_counters()
            self._fetched = not only_scalars

    def serves(self, variable: Variable) -> bool:
        return super().serves(variable) or id(variable) in self._large_slots

    def put(self, changed: Sequence[Variable]) -> bool:
        ids = {id(variable) for variable in changed}
        if slots := {number: slot for number, slot in self._slots.items() if id(slot) in ids}:
            self.servers.put_slots(slots)
        return super().put(changed)

    def _take(self, buffers: list[np.ndarray]) -> None:
        super()._take(buffers)
        if self._scale is not None:
            self._scale.assign(self.servers.news["loss_scale"])

    def _divisibility(self) -> optimizers.Divisibility:
        return optimizers.divisibility(self._model.optimizer)

    def _decays(self) -> dict[int, np.ndarray]:
        """Batch norm's are known. Any other weight that a layer assigns gets the value of the latest push."""
        weights, layers = self.layout.weights, self._model._flatten_layers()
        norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
        known = {id(weight): norm.momentum for norm in norms for weight in (norm.moving_mean, norm.moving_variance)}
        return {
            place: np.concatenate(
                [
                    np.full(math.prod(weights[n].shape), known.get(id(weights[n]), 0), buffer.dtype)
                    for n in buffer.numbers
                ]
            )
            for place, buffer in enumerate(self.layout.buffers)
            if buffer.rule == "decay"
        }

    def _fuse_gradients(self, dense: list, sparse: list) -> list[Tensor]:
        gradients = {}
        for variable, gradient in zip(
            self._replica.variables, self._replica.packing.unpack(dense, sparse), strict=True
        ):
            if gradient is not None:
                whole = backend.as_tensor(gradient)
                gradients[id(variable)] = (
                    whole if self._scale is None else whole / keras.ops.cast(self._scale, whole.dtype)
                )
        return self.layout.fuse([gradients.get(id(weight), weight) for weight in self.layout.weights])
