"""Sums the gradients of a group's ranks: during the backward pass with DistributedDataParallel, or a step late."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hpcdl.frameworks.torch import backend
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.distributed import GlooGroup, dist, process_group
from hpcdl.frameworks.torch.objective import Microbatch, Objective
from hpcdl.frameworks.torch.probe import Findings
from hpcdl.spec.train import TrainSpec
from hpcdl.train.group import Group
from hpcdl.train.learner import Arrays

if TYPE_CHECKING:
    from hpcdl.train.mpi_group import MpiGroup

LAG = "lag/"
Future = Any


class AllReduce:
    """Sums flat tensors in place: on the device's own library, on MPI if they are on the CPU, or else on gloo."""

    def __init__(self, spec: TrainSpec, group: Group, device: Device) -> None:
        self._group, self._compressed = group, spec.gradient_compression != "none" and not group.on_one_node
        self.process_group = process_group(group, device) if group.size > 1 else None
        self._mpi = self._thread = None
        if not any(group.all_gather(device.collectives)) and not isinstance(group, GlooGroup):
            self._mpi = cast("MpiGroup", group)
            # MPI spins while it waits, so on a rank's only core a second thread would just take turns with the first.
            has_spare_core = all(group.all_gather(len(os.sched_getaffinity(0)) > 1 and torch.get_num_threads() > 1))
            if group.size > 1 and (spec.gradient_lag or (has_spare_core and self._mpi.allows_threads)):
                self._mpi, self._thread = (
                    self._mpi.for_another_thread("gradient_lag"),
                    ThreadPoolExecutor(1, "hpcdl-sum"),
                )

    def start(self, flat: Tensor, *, exact: bool = False) -> Future:
        """A future of the tensor. With `exact` it is never compressed."""
        compressed = self._compressed and not exact
        if self._group.size > 1 and not (self._mpi and flat.dtype in (torch.float32, torch.float64)):
            sent = flat.bfloat16() if compressed else flat
            summing = dist.all_reduce(sent, group=self.process_group, async_op=True).get_future()
            return summing.then(lambda done: flat.copy_(done.value()[0]) if compressed else done.value()[0])
        future = torch.futures.Future()
        if self._thread:
            self._thread.submit(self._sum_on_mpi, flat, compressed, future)
        else:
            with self._group.timed():
                self._sum_on_mpi(flat, compressed, future)
        return future

    def _sum_on_mpi(self, flat: Tensor, compressed: bool, future: Future) -> None:
        try:
            if self._mpi and self._group.size > 1:
                self._mpi.sum_by_node(flat.numpy(), compressed=compressed)
        except Exception as error:
            if not self._thread:
                raise
            future.set_exception(error)
        else:
            future.set_result(flat)


class _Loss(torch.nn.Module):
    """DistributedDataParallel only looks after what happens in a `forward`, and a training_step is none."""

    def __init__(self, objective: Objective, findings: Findings) -> None:
        super().__init__()
        self.model, self._objective = objective.module, objective
        # Were a rank without samples to touch all parameters, the optimizer would move those that no rank has used.
        self._touched = findings.used if findings.is_reentrant else findings.used[-1:]

    def forward(self, piece: Microbatch | None) -> Tensor:
        if piece is None:
            return sum(parameter.sum().real for parameter in self._touched) * 0
        return self._objective.loss(piece)


class GradientSum:
    """Leaves the whole batch's gradient in each parameter's `grad`, or None if no rank has used the parameter."""

    def __init__(self, objective: Objective, findings: Findings, all_reduce: AllReduce) -> None:
        self._loss = loss = _Loss(objective, findings)
        self._parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
        self._all_reduce, self._lags = all_reduce, objective.spec.gradient_lag
        self._is_parallel = all_reduce.process_group is not None and not self._lags
        self._late = [all_reduce.start(flat) for flat in self._flat_gradients()] if self._lags else []
        if self._is_parallel:
            with warnings.catch_warnings(action="ignore"):  # newer releases have another name for broadcast_buffers
                self._loss = torch.nn.parallel.DistributedDataParallel(
                    loss,
                    process_group=all_reduce.process_group,
                    broadcast_buffers=False,
                    find_unused_parameters=not findings.is_reentrant,
                    gradient_as_bucket_view=True,
                )
            self._loss.register_comm_hook(None, lambda _, bucket: all_reduce.start(bucket.buffer()))
            self._warm_up()

    def backward(
        self, pieces: Sequence[Microbatch], differentiate: Callable[[Tensor], None], after: Callable[[], None]
    ) -> Tensor:
        """Returns this rank's part of the loss. `after` is called when each piece is through."""
        for parameter in self._parameters:
            parameter.grad = None
        losses = []
        for piece in pieces or [None]:  # type: ignore[list-item]
            with self._summing(is_last=not pieces or piece is pieces[-1]):
                losses.append(self._loss(piece))
                differentiate(losses[-1])
            after()
        if self._lags:
            self._swap_with_late()
        return sum((loss.detach() for loss in losses[1:]), losses[0].detach())

    def snapshot(self) -> Arrays:
        """The gradients that are still to be applied."""
        return {f"{LAG}{number}": backend.as_array(future.wait()) for number, future in enumerate(self._late)}

    def restore(self, arrays: Mapping[str, np.ndarray], group: Group) -> None:
        """`arrays` are the leader's."""
        for name, value in self.snapshot().items():
            value = np.array(arrays[name]) if group.leads else value
            group.broadcast_in_place(value)
            backend.assign(self._late[int(name.removeprefix(LAG))].wait(), value)

    def _summing(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return self._loss.no_sync() if self._is_parallel and not is_last else nullcontext()

    def _warm_up(self) -> None:
        """Two steps without samples. DDP may lay out its buckets anew after its first, which changes how sums round.

        It also warns, once and from native code, that it found no unused parameter, unless its first step has one.
        """
        for _ in range(2):
            self.backward([], torch.Tensor.backward, lambda: None)

    def _by_type(self) -> list[list[Tensor]]:
        kinds: dict[Any, list[Tensor]] = {}
        for parameter in self._parameters:
            kinds.setdefault(parameter.dtype.to_real(), []).append(parameter)
        return list(kinds.values())

    def _flat_gradients(self) -> list[Tensor]:
        """For each type: the gradients end to end, and then for each parameter whether it has one."""
        flats = []
        for parameters in self._by_type():
            parts = [_real(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in parameters]
            flats.append(torch.cat([*parts, parts[0].new_tensor([p.grad is not None for p in parameters])]))
        return flats

    def _swap_with_late(self) -> None:
        late = [future.wait() for future in self._late]
        self._late = [self._all_reduce.start(flat) for flat in self._flat_gradients()]
        for parameters, flat in zip(self._by_type(), late, strict=True):
            *parts, used = flat.split([*(_real(p).numel() for p in parameters), len(parameters)])
            is_first = not used.any()  # as in Keras, the first update has gradients of zero
            for parameter, part, count in zip(parameters, parts, used.tolist(), strict=True):
                if count or (is_first and parameter.grad is not None):
                    parameter.grad = torch.empty_like(parameter)
                    _real(parameter.grad).copy_(part.view_as(_real(parameter)))
                else:
                    parameter.grad = None


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
