"""An update in which each rank runs the optimizer on its slice of the large weights only."""

import logging
import math

import numpy as np

from hpcdl.frameworks.keras import backend, optimizers, scaling
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.packing import Gradients
from hpcdl.frameworks.keras.replica import Replica
from hpcdl.train.group import MOST_RANKS_IN_SLICES
from hpcdl.train.mpi_group import MpiGroup

log = logging.getLogger(__name__)


def shardable(replica: Replica, group: MpiGroup) -> list[int]:
    """The places in `Gradients.dense` of the weights whose update is known to be the same on a slice."""
    by_item = optimizers.divisibility(replica.model.optimizer, shares_norms=True) == "item"
    # Slices would cross the network once for each rank of a node, and a sum by node crosses it once.
    if not 1 < group.size <= MOST_RANKS_IN_SLICES or group.has_two_levels or backend.ON_GPU or not by_item:
        return []
    written = {id(variable) for variable in replica.packing.statistics}
    large = [replica.variables[number] for number in replica.packing.large]
    return [
        place
        for place, variable in enumerate(large)
        if variable.dtype == "float32"
        and variable.constraint is None
        and not variable.overwrite_with_gradient
        and id(variable) not in written
    ]


class ShardedUpdate:
    """Updates this rank's slices with a copy of the optimizer. The model's own is only up to date after `settle`."""

    def __init__(self, replica: Replica, group: MpiGroup, places: list[int]) -> None:
        self._replica, self._group, self.places = replica, group, places
        self._numbers = [replica.packing.large[place] for place in places]
        self._updated = list(replica.variables)
        for number in self._numbers:
            own = self._own(replica.variables[number])
            self._updated[number] = keras.Variable("zeros", (own.stop - own.start,), "float32", name=f"slice_{number}")

        optimizer = replica.model.optimizer
        pairs = list(zip(replica.variables, self._updated, strict=True))
        self._copy = optimizers.optimizer_copy(optimizer, pairs)
        tuning = scaling.tuning_of(optimizer)
        self._larc = tuning if tuning and tuning.larc else None
        self._weights = [pairs[number] for number in self._numbers]
        self._slots = list(zip(optimizer.variables, self._copy.variables, strict=True))
        self._apply = backend.compiled(self._apply_gradients, replica.mode)
        self._settled = True
        log.info("each rank updates its own slice of the large weights (%d of them)", len(places))

    def apply(self, gradients: Gradients, buffers: list[np.ndarray]) -> None:
        """Makes one update from the gradients, which are summed except at `places`, and the dense ones' buffers."""
        with self._group.timed():
            for place in self.places:
                self._group.sum_slices(buffers[place])
        self._apply(gradients.dense, gradients.sparse, self._norms(buffers) if self._larc else None)
        for place, (whole, mine) in zip(self.places, self._weights, strict=True):
            # The gradient has served, so its memory becomes the new weight's.
            kept, (own,) = backend.expose([backend.snapshot(mine)])
            with self._group.timed():
                self._group.share_slices(own, buffers[place])
            backend.storage(whole).assign(gradients.dense[place])
            del kept
        self._settled = False

    def settle(self, *, only_scalars: bool = False) -> None:
        if self._settled:
            return
        for whole, mine in self._slots:
            if only_scalars and len(whole.shape):
                continue
            value = mine.numpy()
            if whole.shape != mine.shape:
                own, value = value, backend.empty_like(whole)
                self._group.share_slices(own, value.reshape(-1))
            whole.assign(value)
        self._settled = not only_scalars

    def gather(self) -> dict[int, np.ndarray]:
        """Puts the sliced optimizer variables together as new arrays on the leader.

        A checkpoint uses it, not `settle`.
        """
        gathered = {}
        for whole, mine in () if self._settled else self._slots:
            if whole.shape == mine.shape:
                whole.assign(mine.numpy())
            else:
                flat = self._group.gather_slices(backend.view(backend.snapshot(mine)), math.prod(whole.shape))
                if flat is not None:
                    gathered[id(backend.storage(whole))] = flat.reshape(whole.shape)
        return gathered

    def adopt(self) -> None:
        """Takes this rank's slices from the model and its optimizer."""
        for whole, mine in [*self._weights, *self._slots]:
            value = backend.snapshot(whole)
            mine.assign(value if whole.shape == mine.shape else np.asarray(value).reshape(-1)[self._own(whole)])

    def _norms(self, buffers: list[np.ndarray]) -> np.ndarray:
        """The norm of each sliced weight and of its gradient, over all slices."""
        squares = []
        for place, (whole, mine) in zip(self.places, self._weights, strict=True):
            parts = backend.view(backend.snapshot(mine)), buffers[place][self._own(whole)]
            squares.append([_sum_of_squares(part) for part in parts])
        return np.sqrt(self._group.sum(squares)).astype(np.float32)

    def _own(self, variable: Variable) -> slice:
        return self._group.slices(math.prod(variable.shape))[self._group.rank]

    def _apply_gradients(self, dense: list, sparse: list, norms: Tensor) -> None:
        if self._larc:
            self._larc.whole_norms = {id(own): (norms[n, 0], norms[n, 1]) for n, (_, own) in enumerate(self._weights)}
        gradients = self._replica.packing.unpack(dense, sparse)
        for number in self._numbers:
            gradients[number] = keras.ops.ravel(gradients[number])[self._own(self._replica.variables[number])]
        self._copy.apply(gradients, self._updated)


def _sum_of_squares(flat: np.ndarray) -> float:
    """The sum of squares, taken in pieces, since a long sum in float32 loses digits."""
    return sum(float(piece @ piece) for piece in np.array_split(flat, flat.size // 2**16 + 1))
