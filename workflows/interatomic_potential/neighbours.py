"""The neighbour list of one structure, which may be periodic in any of its directions."""

import numpy as np
from ase.neighborlist import primitive_neighbor_list


def pairs(positions, cell, pbc, cutoff):
    """The two atoms of each pair within the cutoff, in both orders."""
    return np.stack(primitive_neighbor_list("ij", pbc, cell * pbc[:, None], positions, cutoff), axis=1)


def offsets(positions, cell, pbc, cutoff):
    """For each pair, the lattice vector that moves the second atom to its image beside the first."""
    return primitive_neighbor_list("S", pbc, cell * pbc[:, None], positions, cutoff) @ cell
