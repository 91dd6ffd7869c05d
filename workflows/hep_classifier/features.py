"""What the networks and the cuts see of one collision. Towers and jets come as rows, hardest first, in GeV."""

import numpy as np

ETA_LIMIT = 2.5


def calorimeter(towers: np.ndarray, pixels: int) -> np.ndarray:
    """The detector unrolled in eta and phi: each pixel's pt, the electromagnetic part of that, and its tracks."""
    pt, eta, phi, em, tracks = towers[np.abs(towers[:, 1]) < ETA_LIMIT].T
    rows = ((eta / ETA_LIMIT + 1) / 2 * pixels).astype(int).clip(0, pixels - 1)
    columns = np.floor(phi / (2 * np.pi) * pixels).astype(int) % pixels
    image = np.zeros((pixels, pixels, 3), "float32")
    np.add.at(image, (rows, columns), np.column_stack([pt, pt * em, tracks]))
    return image


def sequence(jets: np.ndarray) -> np.ndarray:
    """A row for each jet. Its phi means nothing alone, so it gets the distance to the nearest harder jet instead."""
    pt, eta, phi, mass = jets.T
    distances = np.hypot(eta[:, None] - eta, (phi[:, None] - phi + np.pi) % (2 * np.pi) - np.pi)
    nearest = distances.min(axis=1, where=np.tri(len(pt), k=-1, dtype=bool), initial=np.pi)
    return np.column_stack([np.log(pt), np.abs(eta), nearest, mass / pt])


def cut_variables(small_jets: np.ndarray, large_jets: np.ndarray) -> np.ndarray:
    """What a physicist cuts on, in the order of `VARIABLES` in score.py."""
    eta, mass = large_jets.T
    values = [small_jets[:, 0].sum(), len(small_jets), len(large_jets), mass[:4].sum(), abs(eta[0] - eta[1])]
    return np.array(values, "float32")
