"""Tensors of which each rank holds some rows, as FSDP2 makes them. All functions take plain tensors too."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import backend
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.train.checkpoint_arrays import OwnRows, rows_of


def is_distributed(tensor: Any) -> bool:
    """Whether a tensor is a DTensor. That class takes long to import, and only a sharded model needs it."""
    return hasattr(tensor, "device_mesh")


def is_sharded(tensor: Tensor) -> bool:
    """Whether a tensor is sharded by rows. An optimizer may keep other distributed ones, such as sums of columns."""
    return is_distributed(tensor) and tensor.placements[0].is_shard(0)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, in the tensor's own memory."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Tensor) -> Tensor:
    """The whole tensor. All ranks call it together."""
    return tensor.detach().full_tensor() if is_distributed(tensor) else tensor


def as_stored(tensor: Tensor, parameter: Tensor) -> Any:
    """A parameter or its optimizer state for a checkpoint: `OwnRows` if it is sharded like that, else an array."""
    if is_sharded(parameter) and tensor.shape == parameter.shape:
        if not is_sharded(tensor):
            rows = rows_of(parameter.device_mesh.get_local_rank(), parameter.device_mesh.size(), len(tensor))
            values = backend.as_array(whole(tensor)[rows])
            return OwnRows(tuple(tensor.shape), lambda: values)
        return OwnRows(tuple(tensor.shape), lambda: backend.as_array(local(tensor)))
    return backend.as_array(whole(tensor))


def as_state_of(parameter: Tensor, value: np.ndarray | OwnRows) -> Tensor:
    """A tensor for the optimizer's state of this parameter, distributed as the optimizer would make it."""
    tensor = backend.as_tensor(np.asarray(value)).clone()
    if not (is_distributed(parameter) and tensor.dim()):
        return tensor
    from torch.distributed.tensor import DTensor, Replicate

    mesh, tensor = parameter.device_mesh, tensor.to(parameter.device)
    if isinstance(value, OwnRows):
        return DTensor.from_local(tensor, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride())
    return DTensor.from_local(tensor, mesh, [Replicate()])


def is_about_sharding(error: Exception) -> bool:
    """Whether PyTorch has refused an operation on a distributed tensor. Such errors have no type of their own."""
    return any(words in str(error) for words in ("DTensor", "Sharding propagation", "sharding strategy"))


@contextmanager
def explaining(cause: str) -> Iterator[None]:
    """A block in which such a refusal becomes an error about `shard`, with this cause."""
    try:
        yield
    except RuntimeError as error:
        if not is_about_sharding(error):
            raise
        raise HpcdlError(f"shard: {cause} ({re.split(r'[.,] ', str(error))[0]})") from None


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The norm of each whole tensor. All ranks call it together, and it makes one collective."""
    found = [backend.widened(local(tensor).detach()).norm() for tensor in tensors]
    if numbers := [number for number, tensor in enumerate(tensors) if is_distributed(tensor)]:
        squares = torch.stack([found[number] for number in numbers]).square()
        torch.distributed.all_reduce(squares, group=tensors[numbers[0]].device_mesh.get_group())
        for number, norm in zip(numbers, squares.sqrt(), strict=True):
            found[number] = norm
    return found


class LocalGradients:
    """Stands in for the optimizer of a sharded model before a GradScaler, so that all ranks see an overflow on any."""

    def __init__(self, optimizer: Any) -> None:
        self.step = optimizer.step
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        holders = []
        for gradient in (*map(local, gradients), torch.stack(norms(gradients)).sum()):
            holders.append(holder := gradient.detach())
            holder.grad = gradient
        self.param_groups = [{"params": holders}]
