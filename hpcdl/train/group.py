"""The ranks that train in step, and the collectives that the loop needs. Every rank calls each, in the same order."""

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

MOST_RANKS_IN_SLICES = 16
"""The most ranks that sum an array slice by slice. Each talks to all others, so beyond this MPI's own sum is better."""


class Group(ABC):
    """The ranks that share each batch. Rank 0 is its leader, and the leader of the first group is the job's chief."""

    def __init__(self, rank: int, size: int, first_rank: int = 0, job_size: int | None = None) -> None:
        """`first_rank` and `job_size` place the group among the ranks of the whole job."""
        self.rank, self.size, self.leads = rank, size, rank == 0
        self.job_rank, self.job_size = first_rank + rank, job_size or size
        self.chief = self.job_rank == 0
        """Whether this is the one rank of all groups that runs callbacks and writes files."""
        self._timed_group = self
        self.seconds = 0.0
        """The time spent in `timed` blocks, which counts as communication or waiting."""
        nodes = self.all_gather(os.environ.get("HPCDL_NODE") or socket.gethostname())
        numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes))}
        self.node_of_rank = [numbers[node] for node in nodes]
        self.on_one_node = len(numbers) == 1

    @contextmanager
    def timed(self) -> Iterator[None]:
        before, started = self._timed_group.seconds, time.perf_counter()
        yield
        self._timed_group.seconds = before + time.perf_counter() - started

    def sum(self, values: Any) -> np.ndarray:
        """The sum of some numbers over all ranks, as float64."""
        total = np.array(values, np.float64)
        with self.timed():
            self.sum_in_place(total.reshape(-1))
        return total

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def broadcast(self, value: Any, root: int = 0) -> Any:
        """Gives every rank the root's small Python value."""

    @abstractmethod
    def all_gather(self, value: Any) -> list[Any]: ...

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on the leader, and an empty list elsewhere."""

    @abstractmethod
    def all_reduce_min(self, values: Any) -> np.ndarray: ...

    @abstractmethod
    def sum_in_place(self, flat: np.ndarray) -> None: ...

    @abstractmethod
    def broadcast_in_place(self, array: np.ndarray) -> None:
        """Fills a contiguous array with the leader's values."""
