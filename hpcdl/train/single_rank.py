"""A group of one rank. It does without MPI, so a node's agent can start it, and it costs the scheduler nothing."""

import copy
from typing import Any

import numpy as np

from hpcdl.train.group import Group
from hpcdl.train.mpi_group import MpiGroup


class SingleRank(MpiGroup):
    """An `MpiGroup` whose collectives only copy."""

    allows_threads = True
    has_two_levels = False

    def __init__(self, first_rank: int = 0, job_size: int | None = None) -> None:
        Group.__init__(self, 0, 1, first_rank, job_size)

    def for_another_thread(self, option: str) -> "SingleRank":
        return SingleRank()

    def barrier(self) -> None:
        pass

    def broadcast(self, value: Any, root: int = 0) -> Any:
        return copy.deepcopy(value)

    def all_gather(self, value: Any) -> list[Any]:
        return [copy.deepcopy(value)]

    def gather(self, value: Any) -> list[Any]:
        return [copy.deepcopy(value)]

    def all_reduce_min(self, values: Any) -> np.ndarray:
        return np.array(values, np.float64)

    def sum_in_place(self, flat: np.ndarray) -> None:
        pass

    def sum_by_node(self, flat: np.ndarray, *, compressed: bool = False) -> None:
        pass

    def broadcast_in_place(self, array: np.ndarray) -> None:
        pass

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        return rows.copy()
