"""A stage's part of the optimizer's step."""

from collections import Counter
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Mode, Variable
from hpcdl.frameworks.keras.internals import access, updates
from hpcdl.frameworks.keras.packing import Gradients, Packing
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.state import flatten, unflatten


class StageUpdate:
    """Updates one stage.

    Each rank has the whole optimizer as meta variables, and fills those that its update touches.
    """

    def __init__(self, optimizer: Any, variables: list[Variable], packing: Packing, mesh: Mesh, mode: Mode) -> None:
        self._optimizer, self._variables, self._packing, self._mesh = optimizer, variables, packing, mesh
        self._learns = bool(packing.with_gradients)
        learning = [stage for stage, learns in enumerate(mesh.chain.all_gather(self._learns)) if learns]
        if not learning:
            raise HpcdlError("the loss does not depend on any trainable weight of the model")
        self._learning = mesh.chain.split(int(self._learns))
        self.followed = learning[0] if len(learning) < mesh.stages else None
        """The first stage with gradients, if any stage has none."""
        self._apply = backend.compiled(
            self._apply_gradients, "graph" if updates.looks_at_all_gradients(optimizer) else mode
        )
        with access.watching(reads=True) as used:
            zeros = packing.zeros()
            backend.trace(self._apply, zeros.dense, zeros.sparse)

        slots = [backend.storage(variable) for variable in optimizer.variables]
        touched = mesh.chain.all_gather([number for number, slot in enumerate(slots) if id(slot) in used])
        counts = Counter(number for numbers in touched for number in numbers)
        toucher = {number: stage for stage, numbers in enumerate(touched) for number in numbers}
        self.common = [
            slot
            for number, slot in enumerate(slots)
            if counts[number] > 1 or (not len(slot.shape) and (not counts[number] or len(learning) == 1))
        ]
        """The optimizer's variables that all stages have, such as the count of updates and the learning rate."""
        common = set(map(id, self.common))
        self.owners = {id(slot): toucher.get(n, 0) for n, slot in enumerate(slots) if id(slot) not in common}
        """The stage of each of the optimizer's other variables, by its id."""

    def apply(self, gradients: Gradients) -> None:
        self._apply(gradients.dense, gradients.sparse)
        self.share_counters()

    def share_counters(self) -> None:
        """Sends the `common` variables to stages without gradients, which may need them for scaling or callbacks."""
        if self.followed is not None:
            values = self._mesh.chain.broadcast(flatten(self.common), self.followed)
            unflatten([] if self._learns else self.common, values)

    def finalize(self) -> None:
        if self._learns:
            with updates.only(self._optimizer, self._variables):
                self._optimizer.finalize_variable_values(self._variables)

    def _apply_gradients(self, dense: list, sparse: list) -> None:
        gradients = self._packing.unpack(dense, sparse)
        if self._learns:
            with updates.only(self._optimizer, self._variables), updates.over_all_stages(self._optimizer, self._add_up):
                self._optimizer.apply_gradients(zip(gradients, self._variables, strict=True))

    def _add_up(self, value: np.ndarray) -> np.ndarray:
        return self._learning.sum(value)
