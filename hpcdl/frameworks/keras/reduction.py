"""Sums a step's gradients over the ranks of a group: as they are, in 16 bits, or a step late."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers
from hpcdl.frameworks.keras.packing import Gradients
from hpcdl.frameworks.keras.replica import Replica
from hpcdl.spec.train import TrainSpec
from hpcdl.train.mpi_group import MpiGroup

LAG = "lag/"
_LAG_DEADLINE = 3600.0


def _concatenate(sparse: Sequence[tuple], group: MpiGroup) -> list[tuple]:
    return [(group.concatenate(np.asarray(rows)), group.concatenate(np.asarray(at))) for rows, at in sparse]


class Reduction:
    """The sum of a group's gradients. The statistics that travel with them are never rounded and never late."""

    def __init__(self, spec: TrainSpec, group: MpiGroup, replica: Replica, gpu_aware_mpi: bool) -> None:
        self._group, self._gpu_aware_mpi = group, gpu_aware_mpi
        self._compressed, self._lags = spec.gradient_compression != "none", spec.gradient_lag
        self.is_plain = not (self._compressed or self._lags)
        self._packing = replica.packing
        self._lengths = self._packing.gradient_lengths()
        self._late: Future[Gradients] = Future()
        if self._lags:
            if optimizers.dynamic_scale(replica.model.optimizer) is not None:
                raise HpcdlError("gradient_lag cannot be combined with a LossScaleOptimizer, whose scale would lag too")
            self._background = self._group.for_another_thread("gradient_lag")
            self._thread = ThreadPoolExecutor(1, "hpcdl-lag")
            self._late.set_result(self._packing.zeros())

    def sum(self, gradients: Gradients) -> Gradients:
        if self.is_plain:
            return self.sum_all_but(gradients, [])[0] if self._group.size > 1 else gradients
        with self._group.timed():
            return self._sum_rounded_or_late(gradients)

    def sum_all_but(self, gradients: Gradients, skip: list[int]) -> tuple[Gradients, list[np.ndarray]]:
        """Sums the gradients, except the dense ones at the places in `skip`.

        Also returns the dense ones' flat buffers.
        """
        dense, buffers = backend.expose(gradients.dense, gpu_aware_mpi=self._gpu_aware_mpi)
        with self._group.timed():
            for place, buffer in enumerate(buffers):
                if place not in skip:
                    self._group.sum_by_node(buffer)
            return Gradients(dense, _concatenate(gradients.sparse, self._group)), buffers

    def _sum_rounded_or_late(self, gradients: Gradients) -> Gradients:
        dense, buffers = backend.expose(gradients.dense)
        statistics = [buffer[length:] for buffer, length in zip(buffers, self._lengths, strict=True)]
        for values in statistics:
            self._group.sum_by_node(values)
        own = Gradients(dense, gradients.sparse)
        if not self._lags:
            return self._sum_gradients(own, buffers, self._group)
        late = self._wait()
        self._late = self._thread.submit(self._sum_gradients, own, buffers, self._background)
        dense, late_buffers = backend.expose(late.dense)
        for buffer, length, values in zip(late_buffers, self._lengths, statistics, strict=True):
            buffer[length:] = values
        return Gradients(dense, late.sparse)

    def snapshot(self) -> dict[str, np.ndarray]:
        """The gradients that are still to be applied."""
        if not self._lags:
            return {}
        late = self._wait()
        tensors = [*late.dense, *(tensor for pair in late.sparse for tensor in pair)]
        return {f"{LAG}{number}": np.array(tensor) for number, tensor in enumerate(tensors)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restores the gradients that are still to be applied, from the leader's `arrays`."""
        if not self._lags:
            return
        shapes = self._group.broadcast([(array.shape, array.dtype) for array in arrays.values()])
        values = [np.array(a) for a in arrays.values()] if self._group.leads else [np.empty(*s) for s in shapes]
        for value in values:
            self._group.broadcast_in_place(value)
        dense, rest = values[: len(self._lengths)], values[len(self._lengths) :]
        self._late = Future()
        self._late.set_result(Gradients([*map(backend.as_tensor, dense)], [*zip(rest[::2], rest[1::2], strict=True)]))

    def _wait(self) -> Gradients:
        try:
            return self._late.result(_LAG_DEADLINE)
        except TimeoutError:
            raise HpcdlError(f"the last step's gradients were not summed within {_LAG_DEADLINE:.0f} s") from None

    def _sum_gradients(self, own: Gradients, buffers: list[np.ndarray], group: MpiGroup) -> Gradients:
        for buffer, length in zip(buffers, self._lengths, strict=True):
            group.sum_by_node(buffer[:length], compressed=self._compressed)
        return Gradients(own.dense, _concatenate(own.sparse, group))
