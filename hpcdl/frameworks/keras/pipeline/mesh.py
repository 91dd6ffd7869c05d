"""A group's ranks as replicas times stages, and the messages between the stages of a replica."""

from typing import Any

import mpi4py
import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor
from hpcdl.train.learner import aligned_empty
from hpcdl.train.mpi_group import MpiGroup

_MOST_BYTES = 2**30
"""The most bytes in one message, since MPI's counts are 32-bit."""


class Mesh:
    """This rank's place among the replicas and the stages."""

    def __init__(self, group: MpiGroup, stages: int) -> None:
        if group.size % stages:
            raise HpcdlError(f"{stages} partitions need a multiple of {stages} ranks, but there are {group.size}")
        self.group, self.stages = group, stages
        replica, self.stage = divmod(group.rank, stages)
        self.first, self.last = self.stage == 0, self.stage == stages - 1
        self.peers = group.split(self.stage, (group.job_rank - group.rank) // stages, group.job_size // stages)
        """The ranks that hold this stage. Its `chief` is this stage of the chief's replica."""
        self.chain = group.split(replica)
        """The stages of this replica."""
        self._comm = self.chain.communicator
        self._sending: list[mpi4py.MPI.Request] = []
        self._kept: list[Any] = []

    def send(self, stage: int, note: Any, tensors: dict[str, Tensor] | None = None) -> None:
        """Begins to send tensors to a stage, which the next `receive` or `flush` completes.

        It ends in the next `receive` or `flush`.

        Sends are synchronous, so that MPI's buffers cannot hide a deadlock that larger tensors would meet.
        """
        arrays = {key: _array(tensor) for key, tensor in (tensors or {}).items()}
        header = note, [(key, array.shape, array.dtype.name) for key, array in arrays.items()]
        self._kept.append((tensors, arrays))
        self._sending.append(self._comm.issend(header, stage))
        self._sending += [self._comm.Issend(piece, stage) for array in arrays.values() for piece in _pieces(array)]

    def receive(self, stage: int) -> tuple[Any, dict[str, Tensor]]:
        with self.group.timed():
            note, listed = self._comm.recv(source=stage)
            tensors = {}
            for key, shape, dtype in listed:
                flat = aligned_empty(int(np.prod(shape)), dtype)
                for piece in _pieces(flat):
                    self._comm.Recv(piece, stage)
                tensors[key] = _tensor(flat, shape)
        self.flush()
        return note, tensors

    def flush(self) -> None:
        """Completes all sends.

        A large message only moves while both ranks are inside MPI, so none is left open to compute.
        """
        with self.group.timed():
            mpi4py.MPI.Request.Waitall(self._sending)
        self._sending, self._kept = [], []


def _array(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else backend.view(tensor), order="C")


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    raw = array.reshape(-1).view(np.uint8)
    return [raw[start : start + _MOST_BYTES] for start in range(0, raw.size, _MOST_BYTES)]


def _tensor(flat: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    array = flat.reshape(shape)
    return backend.as_tensor(backend.handed_over(array) if array.dtype.kind == "f" else array)
