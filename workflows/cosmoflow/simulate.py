"""`simulate.py SEED PARTICLES MESH_FACTOR STEPS BOX FILE`: a particle-mesh N-body simulation of dark matter.

The universe is flat ΛCDM, and runs from redshift 9 to 0. Lengths are in Mpc/h, and times in 1/H0. The seed draws the
cosmology as well as the initial noise.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h5py
import numpy as np
from numpy import fft

RANGES = {"Omega0": (0.15, 0.45), "Sigma8": (0.5, 1.1), "PrimordialIndex": (0.9, 1.0)}
HUBBLE, OMEGA_B, T_CMB = 0.7, 0.049, 2.7255
START = 0.1  # the scale factor of the initial conditions
CHUNK = 2**15  # particles at a time, so that the temporary arrays stay in the cache


class Cosmology(NamedTuple):
    omega_m: float
    sigma8: float
    n_s: float


def transfer(k: np.ndarray, omega_m: float) -> np.ndarray:
    """The transfer function with baryons but without their oscillations: Eisenstein and Hu 1998, equations 26 to 31."""
    matter, baryons = omega_m * HUBBLE**2, OMEGA_B / omega_m
    sound_horizon = HUBBLE * 44.5 * np.log(9.83 / matter) / np.sqrt(1 + 10 * (baryons * matter) ** 0.75)
    alpha = 1 - 0.328 * np.log(431 * matter) * baryons + 0.38 * np.log(22.3 * matter) * baryons**2
    shape = omega_m * HUBBLE * (alpha + (1 - alpha) / (1 + (0.43 * k * sound_horizon) ** 4))
    q = k * (T_CMB / 2.7) ** 2 / shape
    logarithm = np.log(2 * np.e + 1.8 * q)
    return logarithm / (logarithm + (14.2 + 731 / (1 + 62.5 * q)) * q**2)


def power(k: np.ndarray, cosmology: Cosmology) -> np.ndarray:
    """The linear power spectrum at redshift 0, with a deviation of sigma8 in spheres of radius 8."""
    omega_m, sigma8, n_s = cosmology
    everywhere = np.geomspace(1e-4, 1e2, 4000)
    x = 8 * everywhere
    window = 3 * (np.sin(x) - x * np.cos(x)) / x**3
    integrand = everywhere ** (3 + n_s) * (transfer(everywhere, omega_m) * window) ** 2 / (2 * np.pi**2)
    variance = integrand.sum() * np.log(everywhere[1] / everywhere[0])
    return sigma8**2 / variance * k**n_s * transfer(k, omega_m) ** 2


def growth(omega_m: float) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """Two functions of the scale factor a: the linear growth factor D, which is 1 today, and its momentum a² dD/dt."""
    a = np.linspace(1e-4, 1, 10000)
    hubble = np.sqrt(omega_m / a**3 + 1 - omega_m)
    integrand = (a * hubble) ** -3
    factor = hubble * (integrand.cumsum() - integrand / 2)
    factor /= factor[-1]
    momentum = a**3 * hubble * np.gradient(factor, a)
    return lambda at: float(np.interp(at, a, factor)), lambda at: float(np.interp(at, a, momentum))


def wave_vectors(side: int) -> list[np.ndarray]:
    """The three components for a real FFT of a cube, in radians per cell."""
    k = 2 * np.pi * fft.fftfreq(side).astype("float32")
    return list(np.meshgrid(k, k, np.abs(k[: side // 2 + 1]), indexing="ij", sparse=True))


def initial_contrast(rng: np.random.Generator, side: int, box: float, cosmology: Cosmology) -> np.ndarray:
    """The Fourier modes of a Gaussian density contrast, as linear theory would have them today."""
    k = np.sqrt(sum(axis**2 for axis in wave_vectors(side))) * side / box
    k[0, 0, 0] = 1
    modes = fft.rfftn(rng.standard_normal((side,) * 3)) * np.sqrt(power(k, cosmology) * (side / box) ** 3)
    modes[0, 0, 0] = modes[side // 2] = modes[:, side // 2] = modes[:, :, side // 2] = 0
    return modes.astype("complex64")


def displacements(contrast: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and second order of Lagrangian perturbation theory, in particle spacings, to be scaled by D and D²."""
    k = wave_vectors(len(contrast))
    squared = sum(axis**2 for axis in k)
    squared[0, 0, 0] = np.inf

    def displacement(modes: np.ndarray) -> np.ndarray:
        return np.array([fft.irfftn(1j * axis / squared * modes).ravel() for axis in k], "float32")

    def tide(i: int, j: int) -> np.ndarray:
        return fft.irfftn(k[i] * k[j] / squared * contrast)

    source = sum(tide(i, i) * tide(j, j) - tide(i, j) ** 2 for i, j in itertools.combinations(range(3), 2))
    return displacement(contrast), displacement(3 / 7 * fft.rfftn(source))


class Mesh:
    """Gravity on a periodic mesh. Positions have the shape (3, particles) and are in cells, with nodes at integers.

    Arrays of the mesh are padded with periodic copies, one layer below and two above, and flattened. A node's
    neighbours then lie at fixed offsets from it.
    """

    def __init__(self, side: int) -> None:
        self.side = side
        self.strides = np.array([(side + 3) ** 2, side + 3, 1])
        self.offsets = self.strides @ np.indices((2, 2, 2)).reshape(3, 8)
        # The inverse of the Laplacian of finite differences, divided by the window of cloud in cell.
        k = wave_vectors(side)
        laplacian = -sum((2 * np.sin(axis / 2)) ** 2 for axis in k)
        laplacian[0, 0, 0] = np.inf
        self.green = 1 / (laplacian * math.prod(np.sinc(axis / (2 * np.pi)) ** 2 for axis in k))

    def clouds(self, positions: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Cloud in cell, in chunks: the index of the node below each particle, and its weight at each offset."""
        for first in range(0, positions.shape[1], CHUNK):
            chunk = slice(first, first + CHUNK)
            below = np.floor(positions[:, chunk])
            fraction, node = positions[:, chunk] - below, below.astype(int) % self.side + 1
            u, v, w = np.stack([1 - fraction, fraction], axis=1)
            yield chunk, (self.strides[:, None] * node).sum(axis=0), (u[:, None, None] * v[:, None] * w).reshape(8, -1)

    def counts(self, positions: np.ndarray) -> np.ndarray:
        """The particles at each node, as a cube without padding."""
        padded = np.zeros((self.side + 3,) * 3, "float32")
        for _, nodes, weights in self.clouds(positions):
            for offset, weight in zip(self.offsets, weights, strict=True):
                np.add.at(padded.ravel()[offset:], nodes, weight)
        for axis in range(3):
            layers = np.moveaxis(padded, axis, 0)
            layers[1] += layers[-2]
        return padded[1:-2, 1:-2, 1:-2]

    def force(self, positions: np.ndarray) -> np.ndarray:
        """-∇φ at each particle, where ∇²φ is the density contrast. In linear theory it equals the displacement."""
        # With any other norm, NumPy makes one of the two transforms in double precision.
        potential = fft.irfftn(fft.rfftn(self.counts(positions), norm="ortho") * self.green, norm="ortho")
        potential = np.pad(potential, (1, 2), "wrap").ravel()
        differences = [potential[: -2 * stride] - potential[2 * stride :] for stride in self.strides]
        force = np.zeros_like(positions)
        for chunk, nodes, weights in self.clouds(positions):
            for axis, stride in enumerate(self.strides):
                before = nodes - stride
                for offset, weight in zip(self.offsets, weights, strict=True):
                    force[axis, chunk] += weight * differences[axis][offset:].take(before)
        return force * (self.side**3 / positions.shape[1] / 2)


def evolve(contrast: np.ndarray, omega_m: float, mesh_factor: int, steps: int) -> np.ndarray:
    """Today's positions, of shape (particles, 3), as fractions of the box.

    The leapfrog's kicks and drifts are FastPM's (Feng et al. 2016), which follow linear growth in any number of steps.
    """
    side, mesh = len(contrast), Mesh(len(contrast) * mesh_factor)
    factor, momentum = growth(omega_m)
    first, second = (mesh_factor * order for order in displacements(contrast))
    # The particles start midway between nodes, where the mesh responds linearly to a small displacement.
    lattice = np.indices((side,) * 3, "float32").reshape(3, -1) * mesh_factor + 0.5
    positions = lattice + factor(START) * first + factor(START) ** 2 * second
    momenta, kicked_to = momentum(START) * (first + 2 * factor(START) * second), START
    for now, then in itertools.pairwise(np.linspace(START, 1, steps + 1)):
        midway = (now + then) / 2
        momenta += (momentum(midway) - momentum(kicked_to)) / factor(now) * mesh.force(positions)
        positions += (factor(then) - factor(now)) / momentum(midway) * momenta
        kicked_to = midway
    fractions = (positions.T + (mesh_factor - 1) / 2) / mesh.side  # the lattice is now symmetric in the box
    return fractions - np.floor(fractions)


if __name__ == "__main__":
    seed, side, mesh_factor, steps = map(int, sys.argv[1:5])
    box = float(sys.argv[5])
    if side % 2:
        sys.exit(f"particles must be even, not {side}")
    for name, value in {"particles": side, "mesh_factor": mesh_factor, "time_steps": steps, "box": box}.items():
        if value <= 0:
            sys.exit(f"{name} must be positive, not {value}")
    rng = np.random.default_rng(seed)
    cosmology = Cosmology(*(rng.uniform(*ends) for ends in RANGES.values()))
    positions = evolve(initial_contrast(rng, side, box, cosmology), cosmology.omega_m, mesh_factor, steps)
    # No masses are written: they are proportional to Omega0, so a density made from them would give it away.
    with h5py.File(sys.argv[6], "w") as file:
        file.create_group("Header").attrs.update(zip(RANGES, cosmology, strict=True), BoxSize=box)
        file["PartType1/Coordinates"] = positions * box
