"""The samples that are predicted, and predictions.h5, which has a row for each, the splits one after another."""

from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.store.atomic import sync
from hpcdl.train.predict.trained_model import Columns


class PredictedSamples:
    """Those of some splits, without any at the end of a series whose inputs are not all there."""

    def __init__(self, datasets: list[Dataset], inputs: list[str]) -> None:
        self.datasets, self._left_out = datasets, []
        for dataset in datasets:
            last = np.arange(dataset.complete, len(dataset))
            self._left_out.append(last[~dataset.present(inputs, last)] if len(last) else last)
        self.counts = [len(dataset) - len(some) for dataset, some in zip(datasets, self._left_out, strict=True)]
        self.total = sum(self.counts)

    def has(self, split: int, indices: np.ndarray) -> np.ndarray:
        return ~np.isin(indices, self._left_out[split])

    def indices(self, split: int) -> np.ndarray:
        return np.delete(np.arange(len(self.datasets[split])), self._left_out[split])

    def rows(self, split: int, indices: np.ndarray) -> np.ndarray:
        return sum(self.counts[:split]) + indices - np.searchsorted(self._left_out[split], indices)


class PredictionWriter(Protocol):
    def write(self, split: int, indices: np.ndarray, lead: int, columns: Columns) -> None: ...

    def close(self) -> None: ...


class PredictionFile:
    def __init__(self, path: Path, samples: PredictedSamples, steps: int | None) -> None:
        self._path, self._samples, self._leads = path, samples, (steps,) if steps else ()
        self._file, datasets = h5py.File(path, "w", locking=False), samples.datasets
        self._columns: dict[str, Any] = {}
        self._file["origin/files"] = np.array([str(file) for file in datasets[0].files], h5py.string_dtype())
        self._file["origin/splits"] = np.array([dataset.split for dataset in datasets], h5py.string_dtype())

    def write(self, split: int, indices: np.ndarray, lead: int, columns: Columns) -> None:
        rows = self._samples.rows(split, indices)
        for name, values in columns.items():
            write_rows(self._column(name, values, self._leads), rows, (lead,) if self._leads else (), values)
        if not lead:
            files, places = self._samples.datasets[split].origins(indices)
            for name, values in {"file": files, "index": places, "split": np.full(len(rows), split, np.int16)}.items():
                write_rows(self._column(f"origin/{name}", values, ()), rows, (), values)

    def close(self) -> None:
        self._file.close()
        sync(self._path)

    def _column(self, name: str, values: np.ndarray, leads: tuple[int, ...]) -> Any:
        if name not in self._columns:
            shape = (self._samples.total, *leads, *values.shape[1:])
            self._columns[name] = self._file.create_dataset(name, shape, values.dtype)
        return self._columns[name]


def write_rows(array: Any, rows: np.ndarray, lead: tuple[int, ...], values: np.ndarray) -> None:
    """With one call for each run of neighbours."""
    for low, high in pairwise([0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]):
        array[(slice(rows[low], rows[low] + high - low), *lead)] = values[low:high]
