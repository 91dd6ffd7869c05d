"""Every variable that a training's future depends on, and how the ranks agree on their values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable
from hpcdl.train.checkpoint import check_fit
from hpcdl.train.mpi_group import MpiGroup

_SEED_STRIDE = 1_000_003


def seed_of_rank(seed: Any, rank: int) -> Any:
    """A rank's own seed, or an array of them, derived from that of rank 0."""
    return (seed + rank * _SEED_STRIDE) % 2**31


def _unique(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(stored): stored for stored in map(backend.storage, variables)}.values())


def flatten(variables: Sequence[Variable]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(variable.numpy()) for variable in variables)], dtype=np.float64)


def unflatten(variables: Sequence[Variable], flat: np.ndarray) -> None:
    start = 0
    for variable in variables:
        shape = tuple(variable.shape)
        value = flat[start : start + math.prod(shape)].reshape(shape)
        variable.assign(value.astype(backend.empty_like(variable).dtype))
        start += value.size


def metric_logs(model: Any) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in model.get_metrics_result().items()}


class TrainingState:
    """The variables of a Keras training: weights, optimizer, metrics and random states."""

    def __init__(self, model: Any, used: Iterable[Variable], group: MpiGroup) -> None:
        """`used` are the variables that the step touches, among them any that the model does not know of."""
        self._model, self.group = model, group
        """The ranks that hold the same variables."""
        self.metrics = _unique(model.metrics_variables)
        weights, optimizer = _unique(model.weights), _unique(model.optimizer.variables)
        known = {id(variable) for variable in (*self.metrics, *weights, *optimizer)}
        rest = [variable for variable in _unique([*model.variables, *used]) if id(variable) not in known]
        self._random = [variable for variable in rest if "seed_generator_state" in variable.name]
        other = [variable for variable in rest if "seed_generator_state" not in variable.name]
        self.named = {
            f"{kind}/{number}": variable
            for kind, variables in (("weights", weights), ("optimizer", optimizer), ("other", other))
            for number, variable in enumerate(variables)
        }
        self.shared = list(self.named.values())
        """The variables that are equal on all ranks. Metrics and random states are each rank's own."""

    def whole(self) -> AbstractContextManager[None]:
        """A block for all ranks together, in which the leader can use all variables, even those of other stages."""
        return nullcontext()

    def holds(self, variable: Variable) -> bool:
        return True

    def everything(self) -> list[Variable]:
        return [*self.shared, *self.metrics, *self._random]

    def start(self) -> None:
        self.broadcast(self.shared)
        self.seed_from(self.group.broadcast(self.seeds()))

    def broadcast(self, variables: Sequence[Variable]) -> None:
        """Gives every rank the leader's values."""
        for variable in variables if self.group.size > 1 else ():
            value = np.asarray(variable.numpy()) if self.group.leads else backend.empty_like(variable)
            self.group.broadcast_in_place(value)
            if not self.group.leads:
                variable.assign(value)

    def logs(self, *, final: bool) -> dict[str, Any]:
        """The metrics over all ranks' samples. After `final` ones the metrics must be reset before they are used."""
        own = flatten(self.metrics)
        unflatten(self.metrics, self.group.sum(own))
        logs = metric_logs(self._model)
        if not final:
            unflatten(self.metrics, own)
        return logs

    def snapshot(self) -> dict[str, Tensor]:
        """The arrays of a checkpoint, on the leader. Later steps do not change them."""
        rows = self.group.gather((flatten(self.metrics), flatten(self._random)))
        if not self.group.leads:
            return {}
        metrics, random = map(np.stack, zip(*rows, strict=True))
        return {name: backend.snapshot(v) for name, v in self.named.items()} | {"metrics": metrics, "random": random}

    def by_name(self, values: Mapping[int, np.ndarray]) -> dict[str, np.ndarray]:
        """Replaces the ids of variables by their names in a checkpoint."""
        return {name: values[id(variable)] for name, variable in self.named.items() if id(variable) in values}

    def restore(self, arrays: Mapping[str, np.ndarray], source: str) -> None:
        """Restores a checkpoint from the leader's `arrays`, which may come from any number of ranks."""
        group = self.group
        if group.leads:
            self._check_fit(arrays, source)
            for name, variable in self.named.items():
                variable.assign(arrays[name])
        self.broadcast(self.shared)
        metrics, random = group.broadcast((arrays.get("metrics"), arrays.get("random")))
        if len(metrics) == group.size:
            unflatten(self.metrics, metrics[group.rank])
            unflatten(self._random, random[group.rank])
        else:
            unflatten(self.metrics, metrics.sum(axis=0) if group.leads else np.zeros_like(metrics[0]))
            self.seed_from(random[0])

    def seeds(self) -> np.ndarray:
        return flatten(self._random)

    def seed_from(self, leaders: np.ndarray) -> None:
        """Sets the random states from the chief's.

        It keeps those that one process would have, and the others get their own.
        """
        states = leaders.reshape(-1, 2).copy()
        if not self.group.chief:
            states[:, 0] = seed_of_rank(states[:, 0], self.group.job_rank)
        unflatten(self._random, states.reshape(-1))

    def _check_fit(self, arrays: Mapping[str, np.ndarray], source: str) -> None:
        needed = {name: tuple(variable.shape) for name, variable in self.named.items()}
        needed |= {"metrics": flatten(self.metrics).shape, "random": flatten(self._random).shape}
        found = {name: array.shape[name in ("metrics", "random") :] for name, array in arrays.items()}
        check_fit(needed, found, source)
