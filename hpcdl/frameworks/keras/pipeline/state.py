"""A training's variables when they are spread over stages. Its checkpoints are those of the uncut model."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable
from hpcdl.frameworks.keras.internals import meta_variables
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.pipeline.remote import RemoteVariables
from hpcdl.frameworks.keras.state import TrainingState, flatten, unflatten

_STAGE_STRIDE = 7_919


class _Fetched:
    """An array that is fetched when it is needed, and not kept."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return backend.view(backend.snapshot(self._variable))


class PipelineState(TrainingState):
    """The state of one stage.

    `shared` lists the whole model's variables, absent ones too, and all stages have all metrics.
    """

    def __init__(self, model: Any, used: Iterable[Variable], mesh: Mesh, remote: RemoteVariables) -> None:
        super().__init__(model, used, mesh.peers)
        self._mesh, self._remote = mesh, remote
        self._drawing = np.zeros((mesh.stages, len(self._random)), bool)
        """Which stage draws from which random state."""

    def note_drawing(self, used: Iterable[Variable]) -> None:
        own = set(map(id, used))
        self._drawing = np.array(self._mesh.chain.all_gather([id(seed) in own for seed in self._random]), bool)

    def whole(self) -> AbstractContextManager[None]:
        return self._remote.whole()

    def holds(self, variable: Variable) -> bool:
        return not meta_variables.is_absent(variable)

    def everything(self) -> list[Variable]:
        return [*filter(self.holds, super().everything())]

    def broadcast(self, variables: Sequence[Variable]) -> None:
        super().broadcast([*filter(self.holds, variables)])

    def logs(self, *, final: bool) -> dict[str, Any]:
        own = flatten(self.metrics)
        unflatten(self.metrics, self._mesh.chain.sum(own))
        logs = super().logs(final=True)
        if not final:
            unflatten(self.metrics, own)
        return logs

    def snapshot(self) -> dict[str, Tensor]:
        """The arrays of a checkpoint, on the leader.

        They can only be read in a block of `whole`, before the next step.
        """
        rows = self.group.gather((self._mesh.chain.sum(flatten(self.metrics)), self.seeds()))
        if not self._mesh.group.leads:
            return {}
        metrics, random = map(np.stack, zip(*rows, strict=True))
        return {name: _Fetched(v) for name, v in self.named.items()} | {"metrics": metrics, "random": random}

    def restore(self, arrays: Mapping[str, np.ndarray], source: str) -> None:
        mesh, peers = self._mesh, self.group
        with self.whole():
            if mesh.group.leads:
                self._check_fit(arrays, source)
                for name, variable in self.named.items():
                    variable.assign(np.asarray(arrays[name]))
        self.broadcast(self.shared)
        metrics, random = mesh.group.broadcast((arrays.get("metrics"), arrays.get("random")))
        if len(metrics) == peers.size:
            unflatten(self.metrics, metrics[peers.rank] * mesh.last)
            unflatten(self._random, random[peers.rank])
        else:
            unflatten(self.metrics, metrics.sum(axis=0) * (mesh.last and peers.leads))
            super().seed_from(random[0])
        self._separate_seeds()

    def seeds(self) -> np.ndarray:
        """The random states, each from the first stage that draws from it."""
        own = self._drawing.argmax(axis=0) == self._mesh.stage
        return self._mesh.chain.sum(super().seeds() * np.repeat(own, 2))

    def seed_from(self, leaders: np.ndarray) -> None:
        super().seed_from(leaders)
        self._separate_seeds()

    def _separate_seeds(self) -> None:
        """Gives different seeds to the stages that draw from one random state."""
        states = flatten(self._random).reshape(-1, 2)
        states[:, 0] += self._drawing[: self._mesh.stage].sum(axis=0) * _STAGE_STRIDE
        unflatten(self._random, states.reshape(-1))
