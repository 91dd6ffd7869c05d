"""The error of the training split's mean as a forecast, by month and hour of the day where there are dates."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import StoredTime, read_manifest
from hpcdl.spec.feedback import content_of
from hpcdl.train.group import Group

_VALUES_PER_READ = 1 << 22
_HOUR, _DAY = 3600, 86400


class Climatology:
    """Of one target. The ranks share the reading, and hold only a few mean fields at a time."""

    def __init__(self, training: Dataset, field: str, group: Group, tick: Callable[[], None]) -> None:
        """`training` gives raw samples. All ranks call `tick` together, once for each batch that they read."""
        self._training, self._field, self._group, self._tick = training, field, group, tick
        time = read_manifest(training.path).get("time")
        self._by_hour = bool(time and "seconds" in time and time.get("step", _DAY) * time["seconds"][0] < 0.99 * _DAY)
        self._bins = self._bins_of(training)

    def forecasts(self, dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """This rank's share of the samples, a few at a time, with the one forecast that they all get.

        Where the training split has no value in a sample's month and hour, the hour counts alone, and then neither.
        """
        bins = self._bins_of(dataset)
        for tile in np.unique(bins[:, 0]).tolist():
            overall = cache(partial(self._mean, tile))
            for hour in np.unique(bins[bins[:, 0] == tile, 1]).tolist():
                of_hour = cache(partial(self._mean, tile, hour)) if self._by_hour else overall
                for month in np.unique(bins[(bins[:, :2] == (tile, hour)).all(axis=1), 2]).tolist():
                    mean = self._mean(tile, hour, month)
                    for wider in (of_hour, overall):
                        mean = np.where(np.isnan(mean), wider(), mean) if np.isnan(mean).any() else mean
                    for indices in self._shares(np.flatnonzero((bins == (tile, hour, month)).all(axis=1))):
                        yield indices, mean

    def _bins_of(self, dataset: Dataset) -> np.ndarray:
        """For each sample: its tile, and the hour and the month of its target."""
        manifest, everyone = read_manifest(dataset.path), np.arange(len(dataset))
        bins = np.zeros((len(dataset), 3), np.int64)
        tiling = manifest.get("series") or manifest.get("time")
        bins[:, 0] = dataset.origins(everyone)[1] % tiling["tiles"] if tiling else 0
        if "time" in manifest:
            shift = content_of(manifest["recipe"]["fields"], self._field).channels[0].shift
            months, hours = _months_and_hours(dataset.times(everyone, shift), manifest["time"])
            bins[:, 1], bins[:, 2] = hours * self._by_hour, months
        return bins

    def _mean(self, *wanted: int) -> np.ndarray:
        sums = np.zeros((2, *self._training.shapes[self._field]))
        for indices in self._shares(np.flatnonzero((self._bins[:, : len(wanted)] == wanted).all(axis=1))):
            values = self._training.take(indices, [self._field])[self._field]
            sums += np.nansum(values, axis=0, dtype=np.float64), (~np.isnan(values)).sum(axis=0)
        total, count = self._group.sum(sums)
        return np.where(count > 0, total / np.maximum(count, 1), np.nan)

    def _shares(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        group = self._group
        size = group.size * max(1, _VALUES_PER_READ // math.prod(self._training.shapes[self._field]))
        for start in range(0, len(indices), size):
            if len(share := np.array_split(indices[start : start + size], group.size)[group.rank]):
                yield share
            self._tick()


def _months_and_hours(times: np.ndarray, time: StoredTime) -> np.ndarray:
    """Both are 0 where there is no date."""
    found, known = np.zeros((2, len(times)), np.int64), np.isfinite(times)
    if "seconds" in time and known.any():
        import cftime

        factor, offset = time["seconds"]
        # A time that was rounded to float32 may lie just before its hour.
        seconds = np.round(times[known] * factor + offset + min(_HOUR / 6, time.get("step", 0) * factor / 4))
        months = [date.month for date in cftime.num2date(seconds, "seconds since 1970-01-01", time["calendar"])]
        found[:, known] = months, seconds % _DAY // _HOUR
    elif epoch := re.match(r"(?i)months? since -?\d+-(\d+)", time["units"]):
        found[0, known] = (int(epoch[1]) - 1 + np.floor(times[known] + 1e-6)) % 12 + 1
    return found
