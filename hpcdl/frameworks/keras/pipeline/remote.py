"""Lets the first stage use the whole model as if it had it, one variable at a time, while the others serve it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable
from hpcdl.frameworks.keras.internals import meta_variables
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.state import flatten, unflatten


class RemoteVariables:
    """Fetches and assigns the variables that other stages hold."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._variables: list[Variable] = []
        self._places: dict[int, tuple[int, int]] = {}
        """The stage of each variable and its number in `_variables`, by its id."""
        self.common: list[Variable] = []
        """Small variables that every stage has."""
        self._serving = self._reads_zeros = False

    def distribute(self, variables: Sequence[Variable], stages: Sequence[int]) -> None:
        """Gives each variable memory in its stage, and none elsewhere."""
        for variable, stage in zip(variables, stages, strict=True):
            self._places[id(variable)] = stage, len(self._variables)
            self._variables.append(variable)
            if stage != self._mesh.stage:
                meta_variables.make_absent(variable, self)
        for variable in variables:
            meta_variables.fill(variable)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """A block in which the group's leader can read and assign any variable.

        Its other stages serve it until the end.
        """
        mesh = self._mesh
        if not mesh.group.leads:
            if mesh.peers.leads:
                self._serve()
            yield
            return
        self._serving = True
        yield
        self._serving = False
        for stage in range(1, mesh.stages):
            mesh.send(stage, None, {"common": flatten(self.common)})
        mesh.flush()

    @contextmanager
    def absent_as_zeros(self) -> Iterator[None]:
        """A block in which absent variables read as zeros, and what is assigned to them is dropped."""
        self._reads_zeros = True
        yield
        self._reads_zeros = False

    def _serve(self) -> None:
        while True:
            number, tensors = self._mesh.receive(0)
            if number is None:
                unflatten(self.common, np.asarray(tensors["common"]))
                return
            if tensors:
                self._variables[number].assign(tensors["value"])
            else:
                self._mesh.send(0, None, {"value": backend.snapshot(self._variables[number])})

    def read(self, variable: Variable) -> Tensor:
        if self._reads_zeros:
            return backend.tf.zeros(variable.shape, variable.dtype)
        stage, number = self._place(variable)
        self._mesh.send(stage, number)
        return self._mesh.receive(stage)[1]["value"]

    def write(self, variable: Variable, value: np.ndarray) -> None:
        if not self._reads_zeros:
            stage, number = self._place(variable)
            self._mesh.send(stage, number, {"value": value})
            self._mesh.flush()

    def traced(self, variable: Variable) -> None:
        if self._serving:
            raise HpcdlError(
                "a callback compiles the whole model, as model.predict and model.evaluate do, but with partitions no "
                "rank has all of it. Call model(x), which fetches the weights one by one, or use a val split"
            )
        if not self._reads_zeros:
            raise self._misplaced(variable)

    def _place(self, variable: Variable) -> tuple[int, int]:
        if not self._serving:
            raise self._misplaced(variable)
        return self._places[id(variable)]

    def _misplaced(self, variable: Variable) -> HpcdlError:
        return HpcdlError(
            f"partitions: stage {self._mesh.stage + 1} uses the weight '{variable.name.removesuffix(':0')}' of shape "
            f"{tuple(variable.shape)}, which is in stage {self._places[id(variable)][0] + 1}. Make it an attribute "
            "of each layer that uses it; a loss can use it by way of a regularizer or add_loss in its own layer"
        )
