"""A Keras model as a `Learner`: Keras's own step, cut where the ranks sum their gradients."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers, precision, scaling
from hpcdl.frameworks.keras.callbacks import KerasCallbacks
from hpcdl.frameworks.keras.device import device_in_use
from hpcdl.frameworks.keras.flat import CompiledFlatWeights
from hpcdl.frameworks.keras.internals import runtime
from hpcdl.frameworks.keras.model import MODEL_FILE, batch_norms
from hpcdl.frameworks.keras.packing import Gradients, wire_type
from hpcdl.frameworks.keras.pipeline import prepare as pipeline
from hpcdl.frameworks.keras.prepare import prepare
from hpcdl.frameworks.keras.reduction import LAG, Reduction
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.frameworks.keras.sharding import ShardedUpdate, shardable
from hpcdl.frameworks.keras.state import flatten, unflatten
from hpcdl.frameworks.keras.variables import KerasVariables
from hpcdl.frameworks.keras.wiring import describe_targets, misfits
from hpcdl.spec.train import GRADIENT_STRATEGIES
from hpcdl.store.atomic import sync
from hpcdl.train.checkpoint import Position
from hpcdl.train.learner import WEIGHTS, Arrays, FlatWeights, Learner, Setup, Weight
from hpcdl.train.mpi_group import MpiGroup

log = logging.getLogger(__name__)


class KerasLearner(Learner):
    """The `Learner` for a compiled Keras model, whole or as one stage of a pipeline."""

    def __init__(self, setup: Setup) -> None:
        spec, group = self._spec, self._group = setup.spec, cast(MpiGroup, setup.group)
        self.device, warnings = device_in_use(spec.device)
        parts = pipeline.prepare(setup, group) if spec.stages > 1 else prepare(setup, group)
        self.replica, self._wiring, self._state = parts.replica, parts.wiring, parts.state
        self._model = model = parts.replica.model
        self.data, self.flop, self.stage = parts.data, parts.flop, parts.replica.stage
        self.warnings = warnings + parts.warnings + misfits(model, parts.wiring, parts.data.dataset.shapes)
        self.choices = {"xla": parts.replica.mode == "xla", "onednn": runtime.uses_onednn(), "cuts": parts.cuts}
        if not backend.ON_GPU:
            xla, onednn = ("with" if self.choices[name] else "without" for name in ("xla", "onednn"))
            log.info("computing %s XLA and %s oneDNN", xla, onednn)
        self.loss_is_mean_over_samples = parts.replica.loss_is_mean_over_samples
        self.variables = KerasVariables(model, parts.state)
        self.weights, self.divisibility = self._changing_weights(), optimizers.divisibility(model.optimizer)
        self.callbacks = KerasCallbacks(spec, model, parts.state, group, self._own_optimizer)
        self._reduction = Reduction(spec, parts.state.group, parts.replica, setup.task.gpu_aware_mpi)
        # Callbacks that look at the model after every batch would have the slices put together each time.
        watched = any("batch" in hook for hook in self.callbacks.hooks)
        may_shard = spec.strategy == "sync" and self._reduction.is_plain and not watched and spec.stages == 1
        places = shardable(parts.replica, group) if may_shard else []
        self._sharded = ShardedUpdate(parts.replica, group, places) if places else None
        if self._sharded:
            self._sharded.adopt()
        self._summed: list[tuple[Gradients, list[np.ndarray]]] = []
        """The summed gradients and the flat buffers of the dense ones, from `backward` until they are used."""
        self._is_training = True

    @property
    def loss_scale(self) -> float | None:
        return precision.scale_of(self._model.optimizer)

    def load(self, share: Share) -> Batch:
        return self._wiring.batch(share)

    def begin(self, position: Position, *, training: bool) -> None:
        self._is_training = training
        if not position.step:
            self._model.reset_metrics()

    def backward(self, batch: Batch, position: Position) -> float:
        self._summed.clear()
        gradients, loss = self.replica.gradients(batch)
        if self._sharded:
            self._summed.append(self._reduction.sum_all_but(gradients, self._sharded.places))
        else:
            self._summed.append((self._reduction.sum(gradients), []))
        return loss

    def step(self) -> None:
        if self._sharded:
            self._sharded.apply(*self._summed.pop())
        else:
            self.replica.apply(self.take_gradients())

    def take_gradients(self) -> Gradients:
        """The whole batch's, in place of `step`."""
        gradients, buffers = self._summed.pop()
        for place in self._sharded.places if self._sharded else ():  # `backward` has left these to the update
            self._group.sum_by_node(buffers[place])
        return gradients

    def flat_weights(self, buffers: Sequence[Sequence[Weight]]) -> FlatWeights:
        return CompiledFlatWeights(self, buffers)

    def evaluate(self, batch: Batch, position: Position) -> None:
        self.replica.evaluate(batch)

    def metrics(self, *, final: bool) -> dict[str, Any]:
        logs = self._state.logs(final=final)
        if not self._is_training:
            return {f"val_{name}": value for name, value in logs.items()}
        is_void = final and logs["loss"] == 0 and precision.has_only_overflowed(self._model)
        return dict.fromkeys(logs, math.nan) if is_void else logs

    def metric_sums(self) -> Arrays:
        return {"all": self._group.sum(flatten(self._state.metrics))}

    def set_metric_sums(self, sums: Mapping[str, np.ndarray]) -> None:
        unflatten(self._state.metrics, sums["all"] if sums else np.zeros_like(flatten(self._state.metrics)))

    def learning_rate(self) -> float | None:
        if self._sharded:
            self._sharded.settle(only_scalars=True)
        return scaling.last_rate(self._model.optimizer)

    def state_dict(self) -> dict[str, Any]:
        gathered = self._state.by_name(self._sharded.gather()) if self._sharded else {}
        arrays = self._state.snapshot() | gathered | self._reduction.snapshot()
        return {name: backend.detached(value) for name, value in arrays.items()} if self._group.leads else {}

    def load_state_dict(self, arrays: Mapping[str, Any], source: str) -> None:
        self._state.restore({name: array for name, array in arrays.items() if not name.startswith(LAG)}, source)
        self._reduction.restore({name: array for name, array in arrays.items() if name.startswith(LAG)})
        if self._sharded:
            self._sharded.adopt()

    def finalize(self) -> None:
        with self._own_optimizer():
            self.replica.finalize()

    def export(self, out: Path) -> dict[str, Any]:
        self.replica.save(out / MODEL_FILE)
        sync(out / MODEL_FILE)
        return {
            "xla": self.choices["xla"],
            "onednn": self.choices["onednn"],
            "inputs": self._wiring.inputs,
            "targets": describe_targets(self._model, self._wiring) if self._spec.targets else [],
        }

    def seeds(self) -> list[float]:
        return self._state.seeds().tolist()

    def seed_from(self, chiefs: list[float]) -> None:
        self._state.seed_from(np.array(chiefs))

    def share_counters(self) -> None:
        self.replica.share_counters()

    def of_first_learning_stage(self, value: int) -> int:
        return self.replica.of_first_learning_stage(value)

    @contextmanager
    def _own_optimizer(self) -> Iterator[None]:
        """A block in which the model's optimizer is up to date. Afterwards the steps go on from what it then holds."""
        if self._sharded:
            self._sharded.settle()
        yield
        if self._sharded:
            self._sharded.adopt()

    def _changing_weights(self) -> list[Weight]:
        """The weights that training changes.

        Batch norm's decays are known; any other assigned weight has the decay 0.
        """
        packing, strategy = self.replica.packing, self._spec.strategy
        learned, written = ({id(weight) for weight in kind} for kind in (packing.with_gradients, packing.statistics))
        if strategy in GRADIENT_STRATEGIES and (both := [w for w in packing.statistics if id(w) in learned]):
            raise HpcdlError(
                f"a layer assigns to its trainable weight {both[0].path}, as spectral normalization does, and under "
                f"{strategy} only the servers change those. Use sync, local_sgd or easgd"
            )
        passes = max(self._spec.rollouts.values())
        decays = {id(w): norm.momentum**passes for norm in batch_norms(self._model) for w in norm.non_trainable_weights}
        return [
            Weight(
                f"{WEIGHTS}{number}",
                math.prod(weight.shape),
                wire_type(weight),
                decay=None if id(weight) in learned else decays.get(id(weight), 0.0),
                divisible=weight.constraint is None and not weight.overwrite_with_gradient,
            )
            for number, weight in enumerate(self._model.weights)
            if id(weight) in learned | written
        ]
