"""Sums and gathers flat tensors over a group's ranks: on the device's own library, on MPI for CPUs, or on gloo."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from hpcdl.frameworks.torch.backend import Tensor, real, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.distributed import GlooGroup, dist, process_group
from hpcdl.spec.train import TrainSpec
from hpcdl.train.group import MOST_RANKS_IN_SLICES, Group
from hpcdl.train.learner import LARGE

if TYPE_CHECKING:
    from hpcdl.train.mpi_group import MpiGroup

Future = Any


class AllReduce:
    """The collectives on tensors of one training."""

    def __init__(self, spec: TrainSpec, group: Group, device: Device) -> None:
        self._group, self._compressed = group, spec.gradient_compression != "none" and not group.on_one_node
        self.process_group = process_group(group, device) if group.size > 1 else None
        self._mpi: MpiGroup | None = None
        self._thread: ThreadPoolExecutor | None = None
        if group.size > 1 and not isinstance(group, GlooGroup) and not any(group.all_gather(device.collectives)):
            self._mpi = mpi = cast("MpiGroup", group)
            # MPI spins while it waits, so on a rank's only core a second thread would just take turns with the first.
            has_cores = all(group.all_gather(min(len(os.sched_getaffinity(0)), torch.get_num_threads()) > 1))
            if spec.gradient_lag or (has_cores and mpi.allows_threads and not spec.shard):
                self._mpi, self._thread = mpi.for_another_thread("gradient_lag"), ThreadPoolExecutor(1, "hpcdl-sum")
        self.runs_beside = group.size > 1 and (self._mpi is None or self._thread is not None)
        """Whether the rank can compute while a sum is under way."""

    def start(self, flat: Tensor, *, exact: bool = False) -> Future:
        """Starts to sum a tensor in place, and returns a future of it. With `exact` it is never compressed."""
        compressed = self._compressed and not exact
        if self._group.size > 1 and not (self._mpi and flat.dtype in (torch.float32, torch.float64)):
            sent = flat.bfloat16() if compressed else flat
            summing = dist.all_reduce(sent, group=self.process_group, async_op=True).get_future()
            return summing.then(lambda done: flat.copy_(done.value()[0]) if compressed else done.value()[0])
        future = torch.futures.Future()
        if self._thread:
            self._thread.submit(self._sum_beside, flat, compressed, future)
        else:
            with self._group.timed():
                self._sum_on_mpi(flat, compressed)
            future.set_result(flat)
        return future

    def all_gather(self, flat: Tensor, own: Tensor) -> None:
        """Fills `flat` with the slices of all ranks. `own` is this rank's slice of it."""
        with self._group.timed():
            if self._mpi:
                self._mpi.all_gather_in_place(flat.view(torch.uint8).numpy())
            else:
                dist.all_gather_single(real(flat).view(-1), real(own).view(-1), group=self.process_group)

    def reduce_scatter(self, own: Tensor, flat: Tensor) -> None:
        """Fills `own` with the sum of this rank's slice of `flat`, which may be overwritten."""
        own, flat, mpi = real(own).view(-1), real(flat).view(-1), self._mpi
        with self._group.timed():
            if self._compressed:
                arrived = torch.empty_like(own, dtype=torch.bfloat16)
                dist.reduce_scatter_single(arrived, flat.bfloat16(), group=self.process_group)
                own.copy_(arrived)
            elif not (mpi and flat.dtype in (torch.float32, torch.float64)):
                dist.reduce_scatter_single(own, flat, group=self.process_group)
            elif mpi.on_one_node and mpi.size <= MOST_RANKS_IN_SLICES:
                mpi.sum_slices(flat.numpy())
                own.copy_(flat[mpi.slices(len(flat))[mpi.rank]])
            else:
                mpi.reduce_scatter(flat.numpy(), own.numpy())

    def _sum_beside(self, flat: Tensor, compressed: bool, future: Future) -> None:
        try:
            self._sum_on_mpi(flat, compressed)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(flat)

    def _sum_on_mpi(self, flat: Tensor, compressed: bool) -> None:
        if (mpi := self._mpi) is None:
            return
        array = flat.numpy()
        if mpi.on_one_node and mpi.size <= MOST_RANKS_IN_SLICES and array.size >= LARGE:
            mpi.sum_in_pieces(array)
        else:
            mpi.sum_by_node(array, compressed=compressed)
