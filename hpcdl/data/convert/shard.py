"""What a worker does: turn a run of pieces into a shard, and leave a record that it is finished."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.convert import blocks
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.placed_array import PlacedArray, stretches_of
from hpcdl.data.convert.plan import Piece
from hpcdl.data.convert.rechunk_plan import ScratchCopies
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.samples import KeptSamples, Sampler
from hpcdl.data.convert.shard_formats import SHARD_FORMATS, ShardContent
from hpcdl.data.convert.sharing import ShapeAndType, SharedArray
from hpcdl.data.convert.statistics import Moments
from hpcdl.data.convert.writeback import WritebackFile
from hpcdl.data.manifest import ManifestTable, describe_file
from hpcdl.data.normalize import is_padding
from hpcdl.data.ragged import Ragged, values_of
from hpcdl.data.readers.base import TEXT
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.store.atomic import replacing, write_record


@dataclass(frozen=True)
class ShardDesign:
    """All that the shards of a dataset have in common."""

    recipe: Recipe
    layout: Layout
    classes: dict[str, list[str]]
    container: str
    compression: str
    shared: Sequence[SharedArray] = ()

    @property
    def ragged(self) -> list[str]:
        return [name for name in self.forms if self.recipe.fields[name].ragged]

    @property
    def forms(self) -> dict[str, ShapeAndType]:
        def dtype(name: str) -> np.dtype:
            given = self.layout.fields[name].dtype
            return np.dtype(self.recipe.fields[name].dtype or "int32") if given == TEXT else given

        return {name: (self.layout.fields[name].shape, dtype(name)) for name in sorted(self.recipe.stored)}


def collect_classes(pieces: list[Piece], recipe: Recipe, layout: Layout) -> list[dict[str, list[str]]]:
    """For each piece and each field of text, the texts that its kept samples hold."""
    names = [name for name in recipe.stored if layout.fields[name].dtype == TEXT]
    results = []
    with Sampler(recipe, layout) as sampler:
        for piece in pieces:
            texts: dict[str, set[str]] = {name: set() for name in names}
            for kept in sampler.kept(piece, names):
                for name in names:
                    texts[name].update(values_of(kept.arrays[name]).ravel().tolist())
            results.append({name: sorted(found - {""}) for name, found in texts.items()})
    return results


@dataclass
class _PieceSummary:
    """The statistics and the counts of one piece."""

    moments: dict[str, Moments]
    samples: int = 0
    dropped: int = 0
    cut: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)


def write_shard(design: ShardDesign, pieces: list[Piece], stem: Path, copies: ScratchCopies) -> dict[str, Any]:
    """Writes the shard of these pieces to `stem` with its suffix. Returns its record, which it writes last."""
    writer = _ShardArrays(design, pieces)
    suffix, write = SHARD_FORMATS[design.container]
    record: dict[str, Any] = {}
    with Sampler(design.recipe, design.layout, copies) as sampler:
        arrays: Any = writer.arrays(sampler)
        count = sum(len(piece.samples) for piece in pieces)
        if writer.may_leave_out or design.ragged:
            arrays = list(arrays)
            count = sum(tally.samples for tally in writer.tallies)
        if count:
            lengths = {name: np.concatenate([each[name].counts for each in arrays]) for name in design.ragged}
            content = ShardContent(design.forms, count, design.compression, writer.placed(), lengths)
            with replacing(stem.with_suffix(suffix), durable=False) as temporary, WritebackFile(temporary) as file:
                places, tables = write(file, content, arrays)
                fault_point("convert.shard", file=pieces[0].file)
                file.flush()
                with ThreadPoolExecutor(1) as thread:
                    synced = thread.submit(os.fsync, file.fileno())
                    record["shard"] = {**describe_file(temporary, ""), "samples": count, "fields": places}
                    synced.result()
            if tables := tables | {name: np.concatenate(parts) for name, parts in writer.tables.items()}:
                record["shard"]["index"] = _write_index(stem.with_suffix(".index"), tables)
    files = [path for path in (stem.with_suffix(suffix), stem.with_suffix(".index")) if count and path.exists()]
    record["files"] = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in files}
    record["pieces"] = [
        {**vars(tally), "key": piece.key, "moments": {name: each.rows.tolist() for name, each in tally.moments.items()}}
        for piece, tally in zip(pieces, writer.tallies, strict=True)
    ]
    write_record(stem.with_suffix(".json"), record, durable=False)
    return record


def _write_index(path: Path, tables: dict[str, np.ndarray]) -> dict[str, Any]:
    places: dict[str, ManifestTable] = {}
    with replacing(path) as temporary, open(temporary, "wb") as file:
        for name, table in tables.items():
            file.write(bytes(-file.tell() % 8))
            places[name] = {"offset": file.tell(), "dtype": table.dtype.name, "shape": list(table.shape)}
            file.write(table.astype(table.dtype.newbyteorder("<")).tobytes())
    return {**describe_file(path, ""), "tables": places}


class _ShardArrays:
    """Yields the arrays of one shard, and gathers its tallies and index tables on the way."""

    def __init__(self, design: ShardDesign, pieces: list[Piece]) -> None:
        self._design, self._pieces = design, pieces
        self._normalized = {name: spec for name, spec in design.recipe.fields.items() if spec.normalize}
        self.may_leave_out = design.recipe.filters or any(piece.lottery or piece.end for piece in pieces)
        self.tallies: list[_PieceSummary] = []
        self.tables: dict[str, list[np.ndarray]] = {}
        self._stretches: list[np.ndarray] = []

    def placed(self) -> list[PlacedArray]:
        """The shared arrays that make this shard smaller. If samples may be left out, `arrays` must have run first."""
        if not self._design.shared or self._pieces[0].end:
            return []
        whole = [np.array([[piece.number, len(piece.samples), piece.file] for piece in self._pieces])]
        stretches = np.concatenate(self._stretches if self.may_leave_out else whole)
        windowed = {name: bool(spec.window) for name, spec in self._design.recipe.fields.items()}
        return [each for array in self._design.shared if (each := PlacedArray(array, stretches, windowed)).saves_space]

    def arrays(self, sampler: Sampler) -> Iterator[dict[str, Any]]:
        for piece in self._pieces:
            self.tallies.append(tally := _PieceSummary({name: self._no_moments(name) for name in self._normalized}))
            for kept in sampler.kept(piece, list(self._design.forms)):
                tally.dropped += kept.dropped
                tally.reasons.update(kept.reasons)
                if not len(kept.origins):
                    continue
                tally.samples += len(kept.origins)
                tally.cut.update(kept.cut)
                if self.may_leave_out:
                    self.tables.setdefault("origins", []).append(kept.origins)
                if self.may_leave_out and self._design.shared:
                    numbers = kept.origins - piece.skipped - piece.samples.start + piece.number
                    self._stretches.append(stretches_of(numbers, piece.file))
                if piece.end:
                    rows = piece.first_row + (kept.origins - piece.skipped) // self._design.layout.tiles
                    self.tables.setdefault("rows_left", []).append(sum(each.rows for each in piece.inputs) - 1 - rows)
                self._keep_lengths(kept)
                _check_indexes(kept, piece)
                for name, moments in tally.moments.items():
                    self._measure(name, kept, moments, piece)
                yield {name: self._numbered(name, array) for name, array in kept.arrays.items()}

    def _no_moments(self, name: str) -> Moments:
        layout = self._design.layout.fields[name]
        return Moments.empty(1 if layout.channel_axis is None else layout.shape[layout.channel_axis])

    def _keep_lengths(self, kept: KeptSamples) -> None:
        """Adds to the index the lengths of the padded fields whose padding the loader must tell from data."""
        for name, spec in self._design.recipe.fields.items():
            layout = self._design.layout.fields[name]
            if layout.pad_axis is not None and spec.store and (spec.normalize or spec.missing == "mask"):
                longest = layout.shape[layout.pad_axis]
                lengths = np.minimum(kept.lengths[name], longest).astype(np.min_scalar_type(longest))
                self.tables.setdefault(f"lengths/{name}", []).append(lengths)

    def _measure(self, name: str, kept: KeptSamples, moments: Moments, piece: Piece) -> None:
        layout, array, padding = self._design.layout.fields[name], values_of(kept.arrays[name]), None
        if not array.size:
            return
        if layout.pad_axis is not None:
            padding = is_padding(kept.lengths[name], array.shape, 1 + layout.pad_axis)
        log = "log1p" in self._normalized[name].normalize
        if log and array.dtype.kind in "if" and (lowest := np.fmin.reduce(array, axis=None)) <= -1:
            row, given = (array.reshape(len(array), -1) <= -1).any(axis=1).argmax(), kept.arrays[name]
            sample = kept.origins[given.sample_of(int(row)) if isinstance(given, Ragged) else row]
            raise HpcdlError(
                f"{piece.name}: field '{name}', sample {sample}: log1p needs values above -1, and there is {lowest:g}"
            )
        moments.add(array, layout.channel_axis, padding, log)

    def _numbered(self, name: str, array: Any) -> Any:
        """Replaces the texts of a field of classes by their numbers."""
        if name not in self._design.classes:
            return array
        if isinstance(array, Ragged):
            return array.with_values(self._numbered(name, array.values))
        numbers: dict[str, Any] = {text: number for number, text in enumerate(self._design.classes[name])}
        numbers[""] = self._design.recipe.fields[name].missing
        texts, places = np.unique(array, return_inverse=True)
        if unknown := [text for text in texts.tolist() if text not in numbers]:
            raise HpcdlError(f"field '{name}': '{unknown[0]}' was not there when the classes were counted")
        codes, lost = blocks.cast(np.array([numbers[text] for text in texts.tolist()]), self._design.forms[name][1])
        if lost is not None and lost.any():
            raise HpcdlError(f"field '{name}': {codes.dtype} cannot hold the numbers of its {len(numbers) - 1} classes")
        return codes[places].reshape(array.shape)


def _check_indexes(kept: KeptSamples, piece: Piece) -> None:
    for name, array in kept.arrays.items():
        if isinstance(array, Ragged) and array.indexes and (found := array.first_outside(kept.arrays[array.indexes])):
            sample, problem = found
            raise HpcdlError(f"{piece.name}: field '{name}', sample {kept.origins[sample]}: {problem} (the first is 0)")
