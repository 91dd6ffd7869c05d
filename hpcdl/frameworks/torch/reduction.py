"""Sums the gradients of a group's ranks: during the backward pass, after it, or a step late."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hpcdl.frameworks.torch import backend, dtensors
from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Tensor, real, torch
from hpcdl.frameworks.torch.device_batch import Microbatch
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.probe import ProbeFindings
from hpcdl.train.group import Group
from hpcdl.train.learner import LARGE, Arrays
from hpcdl.train.muting import muted

LAG = "lag/"


class _Loss(torch.nn.Module):
    """The objective as a module. DistributedDataParallel only sees a `forward`, and a training_step is none."""

    def __init__(self, objective: Objective, touched: list[Tensor]) -> None:
        """A rank without samples gives the `touched` parameters gradients of zero."""
        super().__init__()
        self.model, self._objective, self.touched = objective.module, objective, touched

    def forward(self, piece: Microbatch | None) -> Tensor:
        if piece is None:
            return sum(
                parameter[..., :0].sum().real if parameter.dim() else parameter.real * 0 for parameter in self.touched
            )
        return self._objective.loss(piece)


class GradientSum:
    """Leaves the whole batch's gradient in each parameter's `grad`, or None if no rank has used the parameter.

    This class serves a rank that is alone in its group.
    """

    def __init__(self, objective: Objective, findings: ProbeFindings, all_reduce: AllReduce) -> None:
        self._objective, self._all_reduce = objective, all_reduce
        # Were a rank without samples to touch all parameters, the optimizer would move those that no rank has used.
        self._loss: Any = _Loss(objective, findings.used[-1:])
        self._all = list(objective.module.parameters())
        self._parameters = [p for p in self._all if p.requires_grad and not dtensors.is_sharded(p)]

    def backward(
        self, pieces: Sequence[Microbatch | None], differentiate: Callable[[Tensor], None], after: Callable[[], None]
    ) -> Tensor:
        """Runs the pieces' passes and the sum, and returns this rank's part of the loss. `after` follows each piece."""
        for parameter in self._all:
            parameter.grad = None
        losses = []
        for piece in (pieces := pieces or [None]):
            with self._around(is_last=piece is pieces[-1]):
                differentiate(loss := self._loss(piece))
            losses.append(loss.detach())
            after()
        self._finish()
        return sum(losses[1:], losses[0])

    def evaluate(self, pieces: Sequence[Microbatch]) -> None:
        """Runs only the forward passes of the pieces."""
        for piece in pieces:
            self._objective.loss(piece)

    def snapshot(self) -> Arrays:
        """The arrays that a checkpoint must hold of it."""
        return {}

    def restore(self, arrays: Mapping[str, np.ndarray], group: Group) -> None:
        """Restores a `snapshot` from the leader's `arrays`."""

    def _around(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _finish(self) -> None:
        pass


class DuringBackward(GradientSum):
    """Sums with DistributedDataParallel, which starts on each bucket of gradients as soon as it is full."""

    def __init__(self, objective: Objective, findings: ProbeFindings, all_reduce: AllReduce) -> None:
        super().__init__(objective, findings, all_reduce)
        loss = self._loss
        with warnings.catch_warnings(action="ignore"):  # newer releases have another name for broadcast_buffers
            self._loss = torch.nn.parallel.DistributedDataParallel(
                loss,
                process_group=all_reduce.process_group,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
        self._loss.register_comm_hook(None, lambda _, bucket: all_reduce.start(bucket.buffer()))
        # In its first step that uses all parameters, DDP advises against looking for unused ones.
        touched, loss.touched = loss.touched, self._parameters
        with muted():
            self.backward([], torch.Tensor.backward, lambda: None)
        loss.touched = touched

    def _around(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._loss.no_sync()


class AfterBackward(GradientSum):
    """Sums after the backward pass, for ranks that cannot do it while they compute. Large gradients are not copied."""

    def __init__(self, objective: Objective, findings: ProbeFindings, all_reduce: AllReduce) -> None:
        super().__init__(objective, findings, all_reduce)
        buffers: dict[Any, list[Tensor]] = {}
        for number, parameter in enumerate(self._parameters):
            buffers.setdefault(number if parameter.numel() >= LARGE else parameter.dtype.to_real(), []).append(
                parameter
            )
        self._buffers = list(buffers.values())

    def _finish(self) -> None:
        self._unpack([future.wait() for future in self._start()])

    def _start(self) -> list[Any]:
        """Starts the sums.

        Returns a future of each buffer, and lastly one of how many ranks have used each parameter.
        """
        flats, storages = [], set()
        for parameters in self._buffers:
            parts = [real(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in parameters]
            # Weights that are added to each other can get one tensor as their gradient, which must not be summed twice.
            is_own = len(parts) == 1 and parts[0].untyped_storage().data_ptr() not in storages
            flats.append(parts[0] if is_own else torch.cat(parts))
            storages.add(flats[-1].untyped_storage().data_ptr())
        used = torch.tensor([float(p.grad is not None) for parameters in self._buffers for p in parameters])
        return [*map(self._all_reduce.start, flats), self._all_reduce.start(used.to(flats[0].device), exact=True)]

    def _unpack(self, sums: list[Tensor]) -> None:
        *flats, counts = sums
        used = iter(counts.tolist())
        for parameters, flat in zip(self._buffers, flats, strict=True):
            for parameter, part in zip(parameters, flat.split([real(p).numel() for p in parameters]), strict=True):
                parameter.grad = _shaped(part, parameter) if next(used) else None


class OneStepLate(AfterBackward):
    """Sums during the next step, for `gradient_lag`. As in Keras, the first update is made from gradients of zero."""

    def __init__(self, objective: Objective, findings: ProbeFindings, all_reduce: AllReduce) -> None:
        super().__init__(objective, findings, all_reduce)
        for parameter in findings.used:
            parameter.grad = torch.zeros_like(parameter)
        self._late = self._start()

    def snapshot(self) -> Arrays:
        return {f"{LAG}{number}": backend.as_array(future.wait()) for number, future in enumerate(self._late)}

    def restore(self, arrays: Mapping[str, np.ndarray], group: Group) -> None:
        for future, (name, value) in zip(self._late, self.snapshot().items(), strict=True):
            value = np.array(arrays[name]) if group.leads else value
            group.broadcast_in_place(value)
            backend.assign(future.wait(), value)

    def _finish(self) -> None:
        sums = [future.wait() for future in self._late]
        self._late = self._start()
        self._unpack(sums)


def gradient_sum(objective: Objective, findings: ProbeFindings, all_reduce: AllReduce) -> GradientSum:
    if objective.spec.gradient_lag:
        return OneStepLate(objective, findings, all_reduce)
    if all_reduce.process_group is None:
        return GradientSum(objective, findings, all_reduce)
    # Under reentrant checkpointing DDP cannot tell which parameters a step leaves unused.
    overlaps = all_reduce.runs_beside and not findings.is_reentrant
    return (DuringBackward if overlaps else AfterBackward)(objective, findings, all_reduce)


def _shaped(flat: Tensor, parameter: Tensor) -> Tensor:
    """A gradient laid out as its parameter is, which fused optimizers take for granted."""
    if parameter.is_contiguous() and not parameter.is_complex():
        return flat.view_as(parameter)
    gradient = torch.empty_like(parameter)
    real(gradient).copy_(flat.view_as(real(parameter)))
    return gradient
