"""Reads the coordinates and times that a dataset keeps beside its shards."""

import math
import zipfile
from pathlib import Path

import numpy as np

from hpcdl.data.manifest import Manifest, StoredField
from hpcdl.errors import HpcdlError

COORDINATES = "coordinates.npz"


def read_arrays(folder: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    if "coordinates" not in manifest:
        return {}
    try:
        with open(folder / COORDINATES, "rb") as file, np.load(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise HpcdlError(f"{folder / COORDINATES} cannot be read: {getattr(error, 'strerror', '') or error}") from None


def sample_coordinates(
    field: StoredField, arrays: dict[str, np.ndarray], file: int, index: int
) -> dict[str, np.ndarray]:
    """Of the sample with this origin. A tile gets its part of them."""
    counts = field.get("tiles", [])
    tile = np.unravel_index(index % math.prod(counts), counts) if counts else ()
    found = {}
    for name, stored in field.get("own_coordinates", {}).get(str(file), field.get("coordinates", {})).items():
        region = [
            slice(tile[axis] * field["shape"][axis], (tile[axis] + 1) * field["shape"][axis])
            if axis < len(tile)
            else slice(None)
            for axis in stored["axes"]
        ]
        found[name] = arrays[stored["array"]][(*region, ...)].transpose(np.argsort(stored["axes"])).copy()
    return found


def sample_times(arrays: dict[str, np.ndarray], files: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """NaN for a file that has none."""
    places, times = arrays["time_starts"][files] + rows, np.full(len(files), np.nan)
    known = places < arrays["time_starts"][files + 1]
    times[known] = arrays["time"][places[known]]
    return times
