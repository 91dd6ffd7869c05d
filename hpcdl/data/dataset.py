"""One split of a converted dataset."""

import math
import operator
import os
import resource
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.clock import clock_values
from hpcdl.data.collate import collate as collated
from hpcdl.data.coordinates import RowTimes, read_arrays, sample_coordinates, sample_times
from hpcdl.data.feed import Augment, Feed, sample_of
from hpcdl.data.gather import Wanted, gather
from hpcdl.data.manifest import STAGED, StoredField, read_manifest
from hpcdl.data.normalize import Normalizer
from hpcdl.data.ragged import Ragged, values_of
from hpcdl.data.shards import OpenShard
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.collate import SUFFIXES, Collate
from hpcdl.store.atomic import read_record

Batch = dict[str, Any]
"""Arrays by field. Unless the batch is collated, the samples of a ragged field are a `Ragged`."""


def _mask_of(field: StoredField) -> StoredField:
    shared: Any = {key: value for key, value in field.items() if key not in ("units", "masked", "clock", "indexes")}
    return shared | {"dtype": "float32", "encoding": None}


def open_dataset(
    path: str | os.PathLike[str], split: str = "train", raw: bool = False, forecasts: bool = False
) -> "Dataset":
    """Opens one split of a dataset. With `raw`, samples come as they are stored, without normalization.

    `forecasts` adds, after the `complete` samples, those whose later fields lie past the end of a series.
    """
    return Dataset(Path(path), split, raw, forecasts)


class Dataset:
    """A sequence of samples, each a dict of arrays. It can be pickled, and shared with threads and forks."""

    def __init__(self, path: Path, split: str, raw: bool, forecasts: bool = False) -> None:
        # Resolved, so that a rerun that repoints a step's `out` cannot swap the shards under an open dataset.
        self.path, self.split, self.raw = path.expanduser().resolve(), split, raw
        manifest = read_manifest(self.path)
        if split not in manifest["splits"]:
            raise HpcdlError(f"{path} has no split '{split}'{suggest(split, manifest['splits'])}")
        if (manifest["container"], manifest["compression"]) == ("tfrecord", "gzip"):
            raise HpcdlError(
                f"{path} holds gzipped TFRecords, which cannot be read out of order and are only for other tools; "
                "convert with 'compression: none' or 'format: hdf5'"
            )
        self._fields, self._compression = dict(manifest["fields"]), manifest["compression"]
        self.masks = {
            name: f"{name}@mask" if f"{name}_mask" in self._fields else f"{name}_mask"
            for name, field in self._fields.items()
            if field.get("masked") or (forecasts and "last_rows" in field)
        }
        self._masked = {mask: name for name, mask in self.masks.items()}
        self._fields |= {mask: _mask_of(self._fields[name]) for name, mask in self.masks.items()}
        self.static = frozenset(name for name, field in self._fields.items() if field.get("static"))
        self.clocks = frozenset(name for name, field in self._fields.items() if "clock" in field)
        stored = manifest["splits"][split]
        self._shards, self.complete = stored["shards"] + stored.get("forecast", []) * forecasts, stored["samples"]
        self._starts = np.cumsum([0] + [shard["samples"] for shard in self._shards])
        self.splits = list(manifest["splits"])
        self.files = manifest["files"]
        self.shapes: dict[str, tuple[Any, ...]] = {
            name: tuple(None if size < 0 else size for size in field["shape"]) for name, field in self._fields.items()
        }
        self.ragged = {name: field.get("indexes") for name, field in self._fields.items() if field.get("ragged")}
        self.normalization = {name: field["encoding"] for name, field in self._fields.items()}
        self.dims = {
            name: tuple(field.get("dims") or [""] * len(field["shape"])) for name, field in self._fields.items()
        }
        self.units = {name: field.get("units", "") for name, field in self._fields.items()}
        self._manifest, time = manifest, manifest.get("time")
        self.time_units: str | None = time["units"] if time else None
        self.calendar: str | None = time["calendar"] if time else None
        self.time_step = time.get("step") if time else None
        self._normalizers = {
            name: Normalizer(encoding, self.shapes[name])
            for name, encoding in self.normalization.items()
            if encoding and "normalize" in encoding
        }
        self.dtypes = {
            name: np.dtype("float32" if name in self._normalizers and not raw else field["dtype"])
            for name, field in self._fields.items()
        }
        staged = read_record(self.path / STAGED) or {}
        self._part = staged.get("part")
        # Every node has the few shards of forecasts, and the first one reads them.
        self._holders = self._part["holders"][split] if self._part else []
        self._staged_at = (self.path / STAGED).stat().st_mtime_ns if staged.get("dataset") else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {self.dtypes[name]}{list(shape)}" for name, shape in self.shapes.items())
        return f"<Dataset {self.path}, {self.split}: {len(self):,} samples of {fields}>"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_open", "_arrays", "_row_times")}

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Batch:
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        if np.ndim(index):
            return self.take(np.asarray(index))
        return sample_of(self.take([operator.index(index)]), 0)  # type: ignore[arg-type]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """PyTorch's DataLoader fetches a whole batch through this."""
        batch = self.take(indices)
        return [sample_of(batch, row) for row in range(len(indices))]

    def take(self, indices: Sequence[int] | np.ndarray, fields: Sequence[str] | None = None) -> Batch:
        """Reads the samples with these indices, of some fields or of all."""
        positions = self._checked(indices)
        groups = list(self._by_shard(positions))
        names = [self._known(name) for name in (self._fields if fields is None else fields)]
        batch: Batch = {}
        for name in dict.fromkeys(self._masked.get(name, name) for name in names):
            field, wanted = self._fields[name], self._opened(positions, groups)
            with_padding = field.get("masked", False) or (name in self._normalizers and not self.raw)
            stored, padding = gather(name, field, wanted, len(positions), with_padding=with_padding)
            array, missing = values_of(stored), self._missing(name, stored, positions) if name in self.masks else None
            if missing is not None and self.masks[name] in names:
                mask = (~missing if padding is None else ~(missing | padding)).astype(np.float32)
                batch[self.masks[name]] = Ragged(mask, stored.counts) if isinstance(stored, Ragged) else mask
            if name in names and not self.raw:
                array = self._normalizers[name].apply(array) if name in self._normalizers else array
                for blank in (each for each in (padding, missing) if each is not None):
                    np.copyto(array, 0, where=blank)
            batch[name] = stored.with_values(array) if isinstance(stored, Ragged) else array
        return {name: batch[name] for name in names}

    def lengths(self, field: str, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """How many rows a ragged field has in each of these samples. It does not read them."""
        if self._known(field) not in self.ragged:
            raise HpcdlError(f"{self.path}: field '{field}' is not ragged")
        lengths = np.empty_like(positions := self._checked(indices))
        for shard, rows, slots in self._opened(positions, self._by_shard(positions)):
            offsets = shard.row_offsets(self._masked.get(field, field))
            lengths[slots] = offsets[rows + 1] - offsets[rows]
        return lengths

    def sources_of(self, names: Sequence[str]) -> list[str]:
        """The fields from which `collate` makes the arrays with these names."""
        added = {name + suffix: name for name in self.ragged for suffix in SUFFIXES.values()}
        fields = [self._known(name if name in self._fields else added.get(name, name)) for name in names]
        return list(dict.fromkeys([*fields, *filter(None, map(self.ragged.get, fields))]))

    def sample_bytes(self, field: str) -> int:
        """The bytes of one sample of a field as it is loaded. For a ragged field, their mean."""
        size = math.prod(filter(None, self.shapes[field])) * self.dtypes[field].itemsize
        if field not in self.ragged:
            return int(size)
        rows = sum(shard["fields"][self._masked.get(field, field)]["rows"] for shard in self._shards)
        return int(size * rows // max(1, len(self)))

    def present(self, fields: Sequence[str], indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """For each sample, whether none of these fields lies past the end of its series."""
        needed = [rows for name in fields for rows in self._fields[self._known(name)].get("last_rows", ())]
        return self._rows_left(self._checked(indices)) >= max(needed, default=0)

    def _rows_left(self, positions: np.ndarray) -> np.ndarray:
        """How many rows of its series follow each sample's own. A complete sample has as many as any field needs."""
        left = np.full(len(positions), np.iinfo(np.int64).max)
        for number, rows, slots in self._by_shard(positions):
            if self._starts[number] >= self.complete:
                left[slots] = self._open(number).table("rows_left")[rows]
        return left

    def _missing(self, name: str, stored: np.ndarray | Ragged, positions: np.ndarray) -> np.ndarray:
        """A mask of a field's missing values.

        It also overwrites what lies past the end of a series, with NaN in floats.
        """
        field, array = self._fields[name], values_of(stored)
        missing = np.isnan(array) if field.get("masked") else np.zeros(array.shape, bool)
        if "last_rows" in field and array.size and (positions >= self.complete).any():
            absent = self._rows_left(positions)[:, np.newaxis] < field["last_rows"]
            absent = np.repeat(absent, stored.counts, axis=0) if isinstance(stored, Ragged) else absent
            missing.reshape(*absent.shape, -1)[absent] = True
            array.reshape(*absent.shape, -1)[absent] = np.nan if array.dtype.kind == "f" else 0
        return missing

    def _opened(self, positions: np.ndarray, groups: Iterable[tuple[int, np.ndarray, np.ndarray]]) -> Iterator[Wanted]:
        """Opens the shards one by one, since a batch may come from more of them than can be open at once."""
        for number, rows, slots in groups:
            if self._part and number < len(self._holders) and self._holders[number] != self._part["node"]:
                raise HpcdlError(f"{self.path} holds only a part of the dataset, without sample {positions[slots[0]]}")
            yield self._open(number), rows, slots

    def denormalize(self, field: str, array: Any) -> Any:
        """Turns normalized values into the source's units. They are float64 if float32 cannot hold the stored type."""
        if isinstance(array, Ragged):
            return array.with_values(self.denormalize(field, array.values))
        if self._known(field) not in self._normalizers:
            return np.asarray(array)
        values = self._normalizers[field].undo(np.asarray(array))
        return values.astype(np.result_type(self._fields[field]["dtype"], np.float32))

    def origins(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, the number of its file in `files` and its index in that file."""
        positions = self._checked(indices)
        files, places = np.empty_like(positions), np.empty_like(positions)
        for number, rows, slots in self._by_shard(positions):
            shard = self._shards[number]
            file, first, count = np.array(shard["origins"]).T
            run = np.searchsorted(np.cumsum(count), rows, side="right")
            files[slots] = file[run]
            if "index" in shard and "origins" in shard["index"]["tables"]:
                places[slots] = self._open(number).table("origins")[rows]
            else:
                places[slots] = first[run] + rows - (np.cumsum(count) - count)[run]
        return files, places

    def coordinates(self, field: str, index: int = 0) -> dict[str, np.ndarray]:
        """The coordinates of a field in one sample, by name. Empty if its source had none."""
        files, places = self.origins([index])
        return sample_coordinates(self._fields[self._known(field)], self._arrays, int(files[0]), int(places[0]))

    def times(self, indices: Sequence[int] | np.ndarray, shift: int = 0) -> np.ndarray:
        """For each sample, the time of its unshifted row, or `shift` rows later, in `time_units` and `calendar`.

        Past the end of a series, times go on by its usual step.
        """
        if "time" not in self._manifest:
            raise HpcdlError(f"{self.path} keeps no times: its files had none, or an older hpcdl converted them")
        files, places = self.origins(indices)
        rows = places // self._manifest["time"]["tiles"]
        return self._row_times.at(files, rows, shift) if shift else sample_times(self._arrays, files, rows)

    def clock(self, field: str, times: np.ndarray) -> np.ndarray:
        """The values of a `clock` field for single rows at these times, on a new last axis."""
        if self._known(field) not in self.clocks:
            raise HpcdlError(f"{self.path}: field '{field}' is no clock")
        return clock_values(self._fields[field]["clock"], times, self._manifest["time"]).astype(self.dtypes[field])

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        start: int = 0,
        augment: Augment | None = None,
        collate: Collate = "pad",
    ) -> Iterator[Batch]:
        """The batches of one epoch from number `start` on, read ahead in the background.

        A seed shuffles all samples.
        """
        feed = Feed(self, list(self._fields), 0, [0], augment)
        shares = feed.epoch(batch_size, seed=seed or 0, epoch=epoch, shuffle=seed is not None, start=start)
        return (collated(share.arrays, collate) for share in shares)

    def to_tf(self, batch_size: int, *, seed: int | None = None, epoch: int = 0, augment: Augment | None = None) -> Any:
        """A `tf.data.Dataset` of `batches`. Each pass over it is the next epoch."""
        from hpcdl.data.tf_data import as_tf_dataset

        return as_tf_dataset(self, batch_size, seed, epoch, augment)

    def _holdings(self) -> tuple[int, list[np.ndarray]] | None:
        """If the shards are shared out: this node's number, and each node's samples as rows of (first, count)."""
        if not self._part:
            return None
        runs = np.stack([self._starts[:-1], np.diff(self._starts)], axis=1)
        holders = np.array(self._holders + [0] * (len(self._shards) - len(self._holders)), np.int64)
        ends = np.cumsum(np.bincount(holders, minlength=self._part["nodes"]))
        return self._part["node"], np.split(runs[np.argsort(holders, kind="stable")], ends[:-1])

    @cached_property
    def _open(self) -> Any:
        folder, shards, compression, staged_at = self.path, self._shards, self._compression, self._staged_at
        # An open shard holds up to three descriptors, and a process may have several splits open.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = 4096 if limit == resource.RLIM_INFINITY else min(4096, limit // 12)
        return lru_cache(most)(lambda number: OpenShard(folder, shards[number], compression, staged_at))

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return read_arrays(self.path, self._manifest)

    @cached_property
    def _row_times(self) -> RowTimes:
        return RowTimes(self._manifest, self._arrays)

    def _known(self, field: str) -> str:
        if field not in self._fields:
            raise HpcdlError(f"{self.path} has no field '{field}'{suggest(field, self._fields)}")
        return field

    def _checked(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        positions = np.asarray(indices)
        if not positions.size:
            return np.empty(0, np.int64)
        if positions.ndim != 1 or positions.dtype.kind not in "iu":
            raise TypeError("samples are chosen by an integer, a slice or a list of integers")
        low, high = int(positions.min()), int(positions.max())
        if low < -len(self) or high >= len(self):
            raise IndexError(f"no sample {high if high >= len(self) else low} among {len(self)}")
        positions = positions.astype(np.int64, copy=False)
        return positions % len(self) if low < 0 else positions

    def _by_shard(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each shard's number, the ascending rows that are wanted from it, and their places in `positions`."""
        slots = np.argsort(positions)
        ascending = positions[slots]
        cuts = np.searchsorted(ascending, self._starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            part = slice(cuts[number], cuts[number + 1])
            yield number, ascending[part] - self._starts[number], slots[part]
