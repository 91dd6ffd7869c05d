"""A group of ranks on MPI, with the sums of large arrays that the learners use."""

import importlib
import os
from itertools import pairwise
from typing import Any

import mpi4py
import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.train import dtypes
from hpcdl.train.group import Group

_MOST_ITEMS = 2**28
"""The most items in one call of MPI, whose counts are 32-bit."""
_CACHED_ITEMS = 2**17
"""The items of a piece that is still in the cache when it is added."""
_FEW_ITEMS = 2**12
"""An array of up to so many items is not worth cutting between the ranks of a node."""


class MpiGroup(Group):
    """A `Group` on an MPI communicator."""

    def __init__(self, communicator: "mpi4py.MPI.Intracomm", first_rank: int = 0, job_size: int | None = None) -> None:
        self._comm = communicator
        super().__init__(communicator.rank, communicator.size, first_rank, job_size)
        self.has_two_levels = 1 < len(set(self.node_of_rank)) < self.size
        if self.has_two_levels:
            self._evenly_spread = len(set(np.bincount(self.node_of_rank))) == 1
            self._node = communicator.Split(self.node_of_rank[self.rank], self.rank)
            self._across = communicator.Split(self._node.rank, self.rank)

    @classmethod
    def world(cls, first_rank: int = 0, job_size: int | None = None) -> "MpiGroup":
        """The group of all ranks of this launch. MPI starts only here, and not at all for a single rank."""
        if os.environ.get("WORLD_SIZE") == "1":
            from hpcdl.train.single_rank import SingleRank

            return SingleRank(first_rank, job_size)
        importlib.import_module("mpi4py.MPI")
        expected, found = int(os.environ.get("WORLD_SIZE", mpi4py.MPI.COMM_WORLD.size)), mpi4py.MPI.COMM_WORLD.size
        if expected != found:
            library = " ".join(mpi4py.MPI.Get_library_version().splitlines()[0].split())
            raise HpcdlError(
                f"{expected} ranks were launched, but MPI sees {found}: the launcher does not match the MPI library "
                f"that mpi4py loaded ({library}). Check `launcher`, `launcher_args` and `mpi` in the site file"
            )
        return cls(mpi4py.MPI.COMM_WORLD, first_rank, job_size)

    @property
    def allows_threads(self) -> bool:
        return mpi4py.MPI.Query_thread() >= mpi4py.MPI.THREAD_MULTIPLE

    def for_another_thread(self, option: str) -> "MpiGroup":
        """The same ranks on a communicator of their own. `option` is the key that needs it, for the error."""
        if not self.allows_threads:
            raise HpcdlError(f"{option} needs an MPI with MPI_THREAD_MULTIPLE, which this one does not give")
        return MpiGroup(self._comm.Dup())

    @property
    def communicator(self) -> "mpi4py.MPI.Intracomm":
        return self._comm

    def split(self, part: int, first_rank: int = 0, job_size: int | None = None) -> "MpiGroup":
        """A group of the ranks that name the same part. Their time in `timed` blocks counts as this group's."""
        group = MpiGroup(mpi4py.MPI.Intracomm(self._comm.Split(part, self.rank)), first_rank, job_size)
        group._timed_group = self._timed_group
        return group

    def barrier(self) -> None:
        self._comm.Barrier()

    def broadcast(self, value: Any, root: int = 0) -> Any:
        return self._comm.bcast(value, root)

    def all_gather(self, value: Any) -> list[Any]:
        return self._comm.allgather(value)

    def gather(self, value: Any) -> list[Any]:
        return self._comm.gather(value) or []

    def all_reduce_min(self, values: Any) -> np.ndarray:
        least = np.array(values, np.float64)
        self._comm.Allreduce(mpi4py.MPI.IN_PLACE, least, mpi4py.MPI.MIN)
        return least

    def sum_in_place(self, flat: np.ndarray) -> None:
        for piece in _pieces(flat):
            _sum(self._comm, piece)

    def sum_by_node(self, flat: np.ndarray, *, compressed: bool = False) -> None:
        """Sums in place: within each node, and then across the nodes, so that the array leaves a node only once."""
        across = _sum_in_16_bits if compressed and not self.on_one_node else _sum
        for piece in _pieces(flat):
            if not self.has_two_levels:
                across(self._comm, piece)
            elif self._evenly_spread and piece.size > _FEW_ITEMS:
                counts = _counts(piece.size, self._node.size)
                own = np.empty(counts[self._node.rank], piece.dtype)
                self._node.Reduce_scatter(piece, own, counts)
                across(self._across, own)
                self._node.Allgatherv(own, [piece, counts])
            elif self._node.rank == 0:
                self._node.Reduce(mpi4py.MPI.IN_PLACE, piece)
                across(self._across, piece)
                self._node.Bcast(piece)
            else:
                self._node.Reduce(piece, None)
                self._node.Bcast(piece)

    def broadcast_in_place(self, array: np.ndarray) -> None:
        for piece in _pieces(array.reshape(-1).view(np.uint8)):
            self._comm.Bcast(piece)

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """The rows of all ranks, in the order of the ranks."""
        counts = self.all_gather(len(rows))
        joined = np.empty((sum(counts), *rows.shape[1:]), rows.dtype)
        row = mpi4py.MPI.BYTE.Create_contiguous(int(np.prod(rows.shape[1:])) * rows.itemsize).Commit()
        self._comm.Allgatherv([np.ascontiguousarray(rows), len(rows), row], [joined, counts, row])
        row.Free()
        return joined

    def slices(self, length: int) -> list[slice]:
        """Which part of a flat array each rank owns."""
        return [slice(*ends) for ends in pairwise(length * rank // self.size for rank in range(self.size + 1))]

    def sum_slices(self, flat: np.ndarray) -> None:
        """Leaves the sum over ranks in this rank's slice. MPI's reduce-scatter would copy the whole array first."""
        parts = [flat[part] for part in self.slices(flat.size)]
        own, arrived = parts[self.rank], np.empty(_CACHED_ITEMS, flat.dtype)
        for start in range(0, max(map(len, parts)), _CACHED_ITEMS):
            piece = slice(start, start + _CACHED_ITEMS)
            total = own[piece]
            for target, source in self._partners():
                self._comm.Sendrecv(parts[target][piece], target, recvbuf=arrived[: total.size], source=source)
                total += arrived[: total.size]

    def share_slices(self, own: np.ndarray, flat: np.ndarray) -> None:
        """Fills `flat` with every rank's `own` slice."""
        parts = [flat[part] for part in self.slices(flat.size)]
        for start in range(0, max(map(len, parts)), _CACHED_ITEMS):
            piece = slice(start, start + _CACHED_ITEMS)
            parts[self.rank][piece] = own[piece]
            for target, source in self._partners():
                self._comm.Sendrecv(own[piece], target, recvbuf=parts[source][piece], source=source)

    def sum_in_pieces(self, flat: np.ndarray) -> None:
        """Sums in place. Each piece is added up and sent back while it is in the cache, unlike in MPI's own sum."""
        length = _CACHED_ITEMS * self.size
        for start in range(0, flat.size, length):
            piece = flat[start : start + length]
            self.sum_slices(piece)
            self.share_slices(piece[self.slices(piece.size)[self.rank]], piece)

    def all_gather_in_place(self, flat: np.ndarray) -> None:
        """Fills the other ranks' slices, which must be of one length."""
        if flat.size <= _MOST_ITEMS:
            self._comm.Allgather(mpi4py.MPI.IN_PLACE, flat)
            return
        for owner, part in enumerate(flat.reshape(self.size, -1)):
            for piece in _pieces(part):
                self._comm.Bcast(piece, owner)

    def reduce_scatter(self, flat: np.ndarray, own: np.ndarray) -> None:
        """Fills `own` with the sum over ranks of this rank's slice. The slices must be of one length."""
        if flat.size <= _MOST_ITEMS:
            self._comm.Reduce_scatter_block(flat, own)
            return
        for owner, part in enumerate(flat.reshape(self.size, -1)):
            for piece, total in zip(_pieces(part), _pieces(own), strict=True):
                self._comm.Reduce(piece, total if owner == self.rank else None, root=owner)

    def gather_slices(self, own: np.ndarray, length: int) -> np.ndarray | None:
        """On the leader, a new array of every rank's `own` slice."""
        if not self.leads:
            for piece in _pieces(own):
                self._comm.Send(piece, 0)
            return None
        flat = np.empty(length, own.dtype)
        first, *others = (flat[part] for part in self.slices(length))
        first[:] = own
        for source, part in enumerate(others, 1):
            for piece in _pieces(part):
                self._comm.Recv(piece, source)
        return flat

    def _partners(self) -> list[tuple[int, int]]:
        return [((self.rank + shift) % self.size, (self.rank - shift) % self.size) for shift in range(1, self.size)]


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    """Views of a flat array that are each short enough for one call of MPI."""
    return [flat[start : start + _MOST_ITEMS] for start in range(0, flat.size, _MOST_ITEMS)]


def _counts(length: int, parts: int) -> list[int]:
    return [stop - start for start, stop in pairwise(length * part // parts for part in range(parts + 1))]


def _sum(communicator: Any, flat: np.ndarray) -> None:
    communicator.Allreduce(mpi4py.MPI.IN_PLACE, flat)


def _sum_in_16_bits(communicator: Any, flat: np.ndarray) -> None:
    """Sums in place, and sends bfloat16.

    Each rank adds up one slice in full precision, so a value is rounded twice however many ranks there are.
    """
    counts = _counts(flat.size, communicator.size)
    own, rounded = counts[communicator.rank], flat.astype(dtypes.bfloat16())
    arrived = np.empty((communicator.size, own), dtypes.bfloat16())
    communicator.Alltoallv([rounded.view(np.uint16), counts], [arrived.view(np.uint16), [own] * communicator.size])
    total = arrived.astype(flat.dtype).sum(axis=0).astype(dtypes.bfloat16())
    communicator.Allgatherv(total.view(np.uint16), [rounded.view(np.uint16), counts])
    flat[:] = rounded
