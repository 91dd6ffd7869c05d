"""Reads the coordinates and times that a dataset keeps beside its shards."""

import math
import zipfile
from pathlib import Path

import numpy as np

from hpcdl.data.clock import times_after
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
    """A field's coordinates in the sample with this file and index. A tile gets its part of them."""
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
    """The times of these rows of these files, with NaN for a file that has none."""
    places, times = arrays["time_starts"][files] + rows, np.full(len(files), np.nan)
    known = places < arrays["time_starts"][files + 1]
    times[known] = arrays["time"][places[known]]
    return times


class RowTimes:
    """The times of rows before and after given ones, across joined files and past the ends of a series."""

    def __init__(self, manifest: Manifest, arrays: dict[str, np.ndarray]) -> None:
        self._time, self._arrays = manifest["time"], arrays
        each_file = [[[file, 0, count]] for file, count in enumerate(np.diff(arrays["time_starts"]).tolist())]
        runs = manifest["series"]["runs"] if "series" in manifest else each_file
        self._files, self._firsts, counts = np.array([part for run in runs for part in run]).T
        self._starts = np.cumsum(counts) - counts
        self._run_starts = np.cumsum([0, *(sum(count for _, _, count in run) for run in runs)])
        self._order = np.lexsort((self._firsts, self._files))
        self._keys = (self._files << 40 | self._firsts)[self._order]

    def at(self, files: np.ndarray, rows: np.ndarray, shift: int) -> np.ndarray:
        part = self._order[np.searchsorted(self._keys, files << 40 | rows, "right") - 1]
        own = self._starts[part] + rows - self._firsts[part]
        run = np.minimum(np.searchsorted(self._run_starts, own, "right"), len(self._run_starts) - 1)
        nearest = np.clip(own + shift, self._run_starts[run - 1], self._run_starts[run] - 1)
        part = np.searchsorted(self._starts, nearest, "right") - 1
        times = sample_times(self._arrays, self._files[part], self._firsts[part] + nearest - self._starts[part])
        times[np.isnan(sample_times(self._arrays, files, rows))] = np.nan
        return times_after(times, own + shift - nearest, self._time)
