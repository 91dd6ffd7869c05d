"""Run on six ranks: sums by node equal a flat sum on every layout of the nodes, and long arrays go in pieces."""

import os

import ml_dtypes
import numpy as np
from mpi4py import MPI

from hpcdl.train import mpi_group
from hpcdl.train.mpi_group import MpiGroup

rank = MPI.COMM_WORLD.rank
for layout in ("aaabbc", "aaabbb", "aabbcc", "abcdef", "aaaaaa"):
    os.environ["HPCDL_NODE"] = layout[rank]
    group = MpiGroup(MPI.COMM_WORLD)
    assert group.has_two_levels == (1 < len(set(layout)) < 6)
    for size in (0, 1, 7, 10_001):
        whole = np.random.default_rng(size).integers(-9999, 9999, (6, size)).astype("float32")
        exact, rounded = whole[rank].copy(), whole[rank].copy()
        group.sum_by_node(exact)
        assert exact.tobytes() == whole.sum(axis=0).tobytes(), (layout, size)
        group.sum_by_node(rounded, compressed=True)
        assert len({own.tobytes() for own in group.all_gather(rounded)}) == 1
        assert np.all(np.abs(rounded - exact) <= np.abs(whole).sum(axis=0) / 2**7), (layout, size)
        crosses_nodes = len(set(layout)) > 1
        assert np.array_equal(rounded, rounded.astype(ml_dtypes.bfloat16) if crosses_nodes else exact), (layout, size)


class ShortCounts(MPI.Intracomm):
    """Refuses a long array, as an MPI with 32-bit counts does."""

    def __getattribute__(self, name):
        def checked(*arguments, **options):
            assert all(np.size(each) <= mpi_group._MOST_ITEMS for each in arguments if isinstance(each, np.ndarray))
            return found(*arguments, **options)

        found = super().__getattribute__(name)
        return checked if callable(found) else found


mpi_group._MOST_ITEMS, group = 12, MpiGroup(ShortCounts(MPI.COMM_WORLD))
for size in (2, 29):
    whole, own = np.arange(6.0 * size), np.empty(size)
    gathered = np.where(whole // size == rank, whole, -1)
    group.all_gather_in_place(gathered)
    group.reduce_scatter(whole * rank, own)
    assert np.array_equal(gathered, whole) and np.array_equal(own, 15 * whole.reshape(6, size)[rank]), size
if rank == 0:
    print("all equal")
