"""Starts torch.distributed among a group's ranks, and offers the loop's collectives on gloo where there is no MPI."""

import atexit
import functools
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import torch
from hpcdl.frameworks.torch.device import Device, own_device
from hpcdl.train.group import Group

dist = torch.distributed
_LOOPBACK = "127.0.0.1"
_DEADLINE = timedelta(hours=3)
"""The time limit of a collective. It is longer than a rank waits for a server; the supervisor finds a hang sooner."""


def _start(rank: int, size: int, port: int, share_port: Callable[[int], int]) -> None:
    """Starts torch.distributed, once. With port 0 the leader takes a free one, and `share_port` tells the others."""
    if dist.is_initialized():
        return
    host = os.environ.get("MASTER_ADDR", _LOOPBACK) if size > 1 else _LOOPBACK
    if host == _LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    options: dict[str, Any] = {"timeout": _DEADLINE}
    if rank == 0:
        listener = socket.create_server((host if host == _LOOPBACK else "", port), backlog=max(size, 128))
        port = listener.getsockname()[1]
        options |= {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(host, share_port(port), size, **options)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_DEADLINE)
    atexit.register(dist.destroy_process_group)


def process_group(group: Group, device: Device) -> Any:
    """The group for sums of tensors: on the device's own library if each rank has a device to itself, else on gloo."""
    _start(group.rank, group.size, 0, group.broadcast)
    backends, identities = zip(*group.all_gather((device.collectives, device.identity)), strict=True)
    is_native = device.collectives and len(set(backends)) == 1 and len(set(identities)) == group.size
    return _native_group(device.collectives) if is_native else dist.group.WORLD


@functools.cache
def _native_group(backend: str) -> Any:
    return dist.new_group(backend=backend, timeout=_DEADLINE)


def multiply_and_sum(group: Group) -> tuple[str, list[str]]:
    device = own_device("auto")
    ones = torch.ones(64, 64, device=device.torch)
    product = ones @ ones
    dist.all_reduce(product, group=process_group(group, device))
    if (total := product[0, 0].item()) != 64 * group.size:
        raise HpcdlError(f"PyTorch on {device.name} gave {total:g} where {64 * group.size} is right")
    return device.name, device.warnings


class GlooGroup(Group):
    """A `Group` on torch.distributed, for software without MPI."""

    def __init__(self, first_rank: int = 0, job_size: int | None = None) -> None:
        """The ranks find each other by the variables that torchrun would set."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        _start(rank, size, int(os.environ["MASTER_PORT"]) if size > 1 else 0, int)
        super().__init__(rank, size, first_rank, job_size)

    def barrier(self) -> None:
        dist.barrier()

    def broadcast(self, value: Any, root: int = 0) -> Any:
        values = [value]
        dist.broadcast_object_list(values, root)
        return values[0]

    def all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size if self.leads else None
        dist.gather_object(value, values)
        return values or []

    def all_reduce_min(self, values: Any) -> np.ndarray:
        least = np.array(values, np.float64)
        dist.all_reduce(torch.from_numpy(least), dist.ReduceOp.MIN)
        return least

    def sum_in_place(self, flat: np.ndarray) -> None:
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(flat))

    def broadcast_in_place(self, array: np.ndarray) -> None:
        raw = array.reshape(-1).view(np.uint8)
        dist.broadcast(torch.from_numpy(np.require(raw, requirements="W") if self.leads else raw), 0)
