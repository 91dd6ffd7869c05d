"""The error of the training split's mean as a forecast, by month and hour of the day where there are dates."""

import math
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import StoredTime, read_manifest
from hpcdl.faults import fault_point
from hpcdl.spec.feedback import content_of
from hpcdl.store.atomic import replacing
from hpcdl.train.control import Stopped
from hpcdl.train.predict.reporter import SAVE_INTERVAL, Reporter

_VALUES_PER_READ = 1 << 22
_HOUR, _DAY = 3600, 86400


class Climatology:
    """The climatology of one target, scored on one split.

    The ranks share the reading, and hold only a few mean fields at a time.
    """

    def __init__(self, training: Dataset, dataset: Dataset, field: str, reporter: Reporter, file: Path) -> None:
        """All ranks call it. `training` gives raw samples. The leader keeps in `file` how far the work has come."""
        self._training, self._dataset, self._field, self._file = training, dataset, field, file
        self._reporter, self._group = reporter, reporter.group
        axis = read_manifest(training.path).get("time")
        self._by_hour = bool(axis and "seconds" in axis and axis.get("step", _DAY) * axis["seconds"][0] < 0.99 * _DAY)
        self._bins = self._bins_of(training)
        self._state: dict[str, np.ndarray] = self._group.broadcast(self._load() if self._group.leads else None)
        """The bin, sums and samples read of each mean under way: by tile, by hour too, and by month too."""
        self._errors = self._state.pop("errors", np.zeros(0)) * self._group.leads
        """The errors of the samples that this rank has scored. The leader also has those from earlier launches."""
        self._scored = self._state.pop("scored", np.zeros(len(dataset), bool))
        self._saved_at, self._reads = time.monotonic(), 0

    def errors(self, shape: tuple[int, ...], score: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """The errors of each sample, in `shape`.

        `score` works them out for some samples and the forecast that they share.

        Where the training split has no value in a sample's month and hour, the hour counts alone, and then neither.
        """
        bins, left = self._bins_of(self._dataset), np.flatnonzero(~self._scored)
        self._errors = self._errors if self._errors.size else np.zeros((len(bins), *shape))
        for wanted in np.unique(bins[left], axis=0).tolist():
            mean = self._mean(wanted)
            for depth in (2, 1)[not self._by_hour :]:
                mean = np.where(np.isnan(mean), self._mean(wanted[:depth]), mean) if np.isnan(mean).any() else mean
            for batch, own in self._batches(left[(bins[left] == wanted).all(axis=1)]):
                if len(own):
                    self._errors[own] = score(own, mean)
                self._scored[batch] = True
        if len(left):
            self._state.clear()
            self._save()
        return self._group.sum(self._errors)

    def _bins_of(self, dataset: Dataset) -> np.ndarray:
        """The bin of each sample: its tile, and the hour and the month of its target."""
        manifest, everyone = read_manifest(dataset.path), np.arange(len(dataset))
        bins = np.zeros((len(dataset), 3), np.int64)
        tiling = manifest.get("series") or manifest.get("time")
        bins[:, 0] = dataset.origins(everyone)[1] % tiling["tiles"] if tiling else 0
        if "time" in manifest:
            shift = content_of(manifest["recipe"]["fields"], self._field).channels[0].shift
            months, hours = _months_and_hours(dataset.times(everyone, shift), manifest["time"])
            bins[:, 1], bins[:, 2] = hours * self._by_hour, months
        return bins

    def _mean(self, wanted: list[int]) -> np.ndarray:
        state, shape = self._state, self._training.shapes[self._field]
        which, sums, read = (f"{name}{len(wanted)}" for name in ("bin", "sums", "read"))
        if which not in state or state[which].tolist() != wanted:
            state |= {which: np.array(wanted), sums: np.zeros((2, *shape)), read: np.array(0)}
        indices = np.flatnonzero((self._bins[:, : len(wanted)] == wanted).all(axis=1))
        for batch, own in self._batches(indices[int(state[read]) :]):
            values = self._training.take(own, [self._field])[self._field]
            total = np.nansum(values, axis=0, dtype=np.float64)
            state[sums] += self._group.sum([total, (~np.isnan(values)).sum(axis=0)])
            state[read] += len(batch)
        total, count = state[sums]
        return np.where(count > 0, total / np.maximum(count, 1), np.nan)

    def _batches(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields batches of the indices, each with this rank's share. After each, the ranks report and save if due."""
        group, reporter = self._group, self._reporter
        size = group.size * max(1, _VALUES_PER_READ // math.prod(self._training.shapes[self._field]))
        for start in range(0, len(indices), size):
            yield (batch := indices[start : start + size]), np.array_split(batch, group.size)[group.rank]
            self._reads += 1
            fault_point("predict.climatology", batch=self._reads)
            text = f"working out the climatology of {self._field}, batch {self._reads:,}"
            if reporter.report(text, flag=time.monotonic() > self._saved_at + SAVE_INTERVAL) or reporter.stopping:
                self._save()
            if reporter.stopping:
                raise Stopped

    def _save(self) -> None:
        arrays = self._state | {"errors": self._group.sum(self._errors), "scored": self._scored}
        if self._group.leads:
            with replacing(self._file) as temporary, temporary.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            self._reporter.count_saved()
        self._saved_at = time.monotonic()

    def _load(self) -> dict[str, np.ndarray]:
        with suppress(FileNotFoundError, EOFError, zipfile.BadZipFile), self._file.open("rb") as file:
            return dict(np.load(file))
        return {}


def _months_and_hours(times: np.ndarray, axis: StoredTime) -> np.ndarray:
    """The month and the hour of the day of each time. Both are 0 where there is no date."""
    found, known = np.zeros((2, len(times)), np.int64), np.isfinite(times)
    if "seconds" in axis and known.any():
        import cftime

        factor, offset = axis["seconds"]
        # A time that was rounded to float32 may lie just before its hour.
        seconds = np.round(times[known] * factor + offset + min(_HOUR / 6, axis.get("step", 0) * factor / 4))
        months = [date.month for date in cftime.num2date(seconds, "seconds since 1970-01-01", axis["calendar"])]
        found[:, known] = months, seconds % _DAY // _HOUR
    elif epoch := re.match(r"(?i)months? since -?\d+-(\d+)", axis["units"]):
        found[0, known] = (int(epoch[1]) - 1 + np.floor(times[known] + 1e-6)) % 12 + 1
    return found
