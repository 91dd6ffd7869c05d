"""Where a prediction's columns go in its file, and the layout of predictions.h5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.train.predict.parts import OutputColumn
from hpcdl.train.predict.samples import PredictedSamples
from hpcdl.train.predict.stores import PredictionStore


class ReservedArrays(NamedTuple):
    """The arrays of one column. If there are several, each takes one entry of its last axis."""

    names: list[str]
    chunk_rows: int
    """How many rows must be written together."""


@dataclass(frozen=True)
class FileLayout:
    """The reserved arrays of a prediction's file, and the order of its rows."""

    arrays: dict[str, ReservedArrays]
    """The arrays of each column."""
    order: np.ndarray | None = None
    """The rows of the prediction in the order of the file, if that is another."""


def check_names(targets: Sequence[str], *, has_ragged: bool) -> None:
    for name in {"origin", *["lengths"] * has_ragged}.intersection(targets):
        raise HpcdlError(f"format: predictions.h5 needs the name '{name}' for a group; rename the target or use netcdf")


def create_hdf5(
    store: PredictionStore, samples: PredictedSamples, columns: Mapping[str, OutputColumn], steps: int | None
) -> FileLayout:
    """Creates predictions.h5, with a row for each sample and one split after another. Ragged samples lie end to end."""
    datasets = samples.datasets
    origins = [dataset.origins(samples.indices(split)) for split, dataset in enumerate(datasets)]
    known = {
        "origin/files": np.array([str(file) for file in datasets[0].files], str),
        "origin/splits": np.array([dataset.split for dataset in datasets]),
        "origin/file": np.concatenate([files for files, _ in origins]),
        "origin/index": np.concatenate([places for _, places in origins]),
        "origin/split": np.repeat(np.arange(len(datasets), dtype=np.int16), samples.counts),
    }
    known |= {f"lengths/{name}": column.lengths for name, column in columns.items() if column.lengths is not None}
    for name, values in known.items():
        store.put(name, {}, values, {})
    arrays = {}
    for name, column in columns.items():
        rows = samples.total if column.lengths is None else int(column.lengths.sum())
        dims = {str(axis): length for axis, length in enumerate([rows, *([steps] if steps else []), *column.shape])}
        arrays[name] = ReservedArrays([name], store.reserve(name, dims, column.dtype, {}))
    store.close({})
    return FileLayout(arrays)
