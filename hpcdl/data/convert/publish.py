"""Fixes classes and statistics from the training split, links the shards into place and writes the manifest."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data import functions
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.metadata import Metadata
from hpcdl.data.convert.plan import Piece
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.series_end import FORECAST
from hpcdl.data.convert.shard import ShardDesign
from hpcdl.data.convert.shard_formats import SHARD_FORMATS
from hpcdl.data.convert.statistics import Moments
from hpcdl.data.manifest import MANIFEST, Manifest, Shard, StoredField, StoredFile, describe_file, stored_files
from hpcdl.data.readers.base import TEXT
from hpcdl.errors import HpcdlError, suggest
from hpcdl.faults import fault_point
from hpcdl.spec.globs import natural_key
from hpcdl.store.atomic import link_or_copy, replacing, sync, write_record


@dataclass(frozen=True)
class FinishedShard:
    """A finished shard in the work folder: its path without suffix, its pieces and its record."""

    stem: Path
    pieces: list[Piece]
    record: dict[str, Any]


def check_like(like: Manifest | None, recipe: Recipe, layout: Layout) -> None:
    """Raises unless the fields have the shapes and encodings that they have in the dataset of `like`."""
    for name, old in (like["fields"] if like else {}).items():
        if name not in recipe.stored:
            continue
        new, encoding = layout.fields[name], old["encoding"] or {}
        axis = new.channel_axis and new.channel_axis % len(new.shape)
        for what, before, now in (
            ("shape", tuple(old["shape"]), new.shape),
            ("kind", "text" if "classes" in encoding else "numbers", "text" if new.dtype == TEXT else "numbers"),
            ("normalize", encoding.get("normalize", []), recipe.fields[name].normalize),
            ("channel axis", encoding.get("channel_axis"), axis if "normalize" in encoding else None),
        ):
            if before != now:
                raise HpcdlError(f"field '{name}': its {what} is {now} here, but {before} in the dataset of 'like'")


def name_classes(
    recipe: Recipe, like: Manifest | None, texts_of_pieces: list[tuple[str, Piece, dict[str, list[str]]]]
) -> dict[str, list[str]]:
    """The classes of each field of text: those of `like`, or else those of the training split."""
    classes = {}
    for name in texts_of_pieces[0][2] if texts_of_pieces else ():
        if like and name in like["fields"]:
            known, authority = (like["fields"][name]["encoding"] or {})["classes"], "the dataset of 'like'"
        else:
            trained = {text for split, _, texts in texts_of_pieces if split == "train" for text in texts[name]}
            known, authority = sorted(trained, key=natural_key), "the training split"
        as_set = set(known)
        for split, piece, texts in texts_of_pieces:
            for text in (text for text in texts[name] if text not in as_set):
                hint = "; if the rows are sorted by class, try 'split_by: random'" if split != "train" else ""
                raise HpcdlError(
                    f"{piece.name}: field '{name}' has the class '{text}' in split '{split}', which {authority} lacks"
                    f"{suggest(text, known) if like else hint}"
                )
        if (missing := recipe.fields[name].missing) in range(len(known)):
            raise HpcdlError(
                f"field '{name}': 'missing: {missing}' is the number of the class '{known[int(missing)]}'; use -1"
            )
        classes[name] = known
    return classes


def publish(
    out: Path,
    design: ShardDesign,
    done: dict[str, list[FinishedShard]],
    files: list[str],
    like: Manifest | None,
    metadata: Metadata,
) -> dict[str, Any]:
    forecasts = {name.removesuffix(FORECAST): some for name, some in done.items() if name.endswith(FORECAST)}
    done = {split: some for split, some in done.items() if not split.endswith(FORECAST)}
    tallies = {split: [tally for each in some for tally in each.record["pieces"]] for split, some in done.items()}
    starts = {
        split: count
        for split, some in forecasts.items()
        if (count := sum(tally["samples"] for each in some for tally in each.record["pieces"]))
    }
    samples = {split: sum(tally["samples"] for tally in some) for split, some in tallies.items()}
    dropped = {split: sum(tally["dropped"] for tally in some) for split, some in tallies.items()}
    for split in (split for split, count in samples.items() if not count and split not in starts):
        reason = f"{_why_dropped(design.recipe, tallies[split])} left out all its {dropped[split]:,} samples"
        raise HpcdlError(f"split '{split}' is empty: {reason if dropped[split] else 'there are too few samples'}")
    fields = {name: _describe_field(name, design, tallies.get("train", []), like) for name in design.forms}
    out.mkdir(parents=True, exist_ok=True)
    recipe, code = _keep_recipe(out, design.recipe)
    manifest: Manifest = {
        "kind": "hpcdl dataset",
        "container": design.container,
        "compression": design.compression,
        "fields": fields,
        "recipe": recipe,
        "code": code,
        "files": files,
        "splits": {
            split: {"samples": samples[split], "shards": _link(out, split, some, SHARD_FORMATS[design.container][0])}
            for split, some in done.items()
        },
    }
    for split in starts:
        suffix, end = SHARD_FORMATS[design.container][0], forecasts[split][0].pieces[0].end
        manifest["splits"][split]["forecast"] = _link(out, split + FORECAST, forecasts[split], suffix)
        for name, last in end.last_rows.items() if end else ():
            window = design.recipe.fields[name].window
            if end and last > end.rows_needed:
                fields[name]["last_rows"] = list(range(last - window + 1, last + 1)) if window else [last]
    metadata.write(out, manifest, design.recipe, design.layout)
    fault_point("convert.manifest")
    write_record(out / MANIFEST, manifest)
    cut = sum((Counter(tally["cut"]) for some in tallies.values() for tally in some), Counter[str]())
    return {
        "samples": samples,
        **({"forecasts": starts} if starts else {}),
        "files": len(files),
        "shards": sum(len(split["shards"]) for split in manifest["splits"].values()),
        "bytes": sum(file["bytes"] for file in stored_files(manifest)),
        "dropped": sum(dropped.values()),
        "cut_rows": {name: cut[name] for name, spec in design.recipe.fields.items() if spec.pad},
        "classes": {name: len(names) for name, names in design.classes.items()},
    }


def _why_dropped(recipe: Recipe, tallies: list[dict[str, Any]]) -> str:
    counts = sum((Counter(tally.get("reasons", {})) for tally in tallies), Counter[str]())
    fields = [f"field '{name}' ({count:,} missing)" for name, count in counts.most_common(5)]
    if not fields and not recipe.where:  # shards from before the reasons were counted
        fields = [f"field '{name}'" for name, spec in recipe.fields.items() if spec.missing == "drop"]
    return " and ".join(["'where'"] * bool(recipe.where) + [f"'missing: drop' on {', '.join(fields)}"] * bool(fields))


def _describe_field(
    name: str, design: ShardDesign, training: list[dict[str, Any]], like: Manifest | None
) -> StoredField:
    (shape, dtype), layout, spec = design.forms[name], design.layout.fields[name], design.recipe.fields[name]
    field: StoredField = {"shape": list(shape), "dtype": dtype.name, "encoding": None}
    if layout.pad_axis is not None:
        field["pad_axis"] = layout.pad_axis
    if spec.missing == "mask":
        field["masked"] = True
    if spec.ragged:
        field["ragged"] = True
    if spec.indexes:
        field["indexes"] = spec.indexes
    if spec.clock:
        field["clock"] = spec.clock
    if like and name in like["fields"]:
        field["encoding"] = like["fields"][name]["encoding"]
    elif name in design.classes:
        field["encoding"] = {"classes": design.classes[name]}
    elif spec.normalize:
        axis = layout.channel_axis and layout.channel_axis % len(shape)
        field["encoding"] = {"normalize": spec.normalize, "channel_axis": axis, "statistics": _merge(name, training)}
    return field


def _merge(name: str, training: list[dict[str, Any]]) -> dict[str, Any]:
    if not training:
        raise HpcdlError(f"field '{name}': statistics come from the split 'train' or from 'like', and there is neither")
    total, *others = (Moments(np.array(tally["moments"][name])) for tally in training)
    for other in others:
        total.merge(other)
    if not total.rows[0].all():
        channel = f"channel {total.rows[0].argmin()} of " if total.rows.shape[1] > 1 else ""
        raise HpcdlError(f"{channel}field '{name}' has only NaN or padding in the training split, so no statistics")
    if not np.isfinite(total.rows).all():
        raise HpcdlError(f"field '{name}': its values are too large for statistics; scale them with 'map'")
    return total.summary()


def _link(out: Path, split: str, done: list[FinishedShard], suffix: str) -> list[Shard]:
    (out / split).mkdir(exist_ok=True)
    shards = []
    for number, each in enumerate(each for each in done if "shard" in each.record):
        shard = {**each.record["shard"], "path": f"{split}/{number:05d}{suffix}", "origins": _origins(each)}
        link_or_copy(each.stem.with_suffix(suffix), out / shard["path"])
        if "index" in shard:
            shard["index"] = {**shard["index"], "path": f"{split}/{number:05d}.index"}
            link_or_copy(each.stem.with_suffix(".index"), out / shard["index"]["path"])
        shards.append(shard)
    sync(out / split)
    return shards  # type: ignore[return-value]


def _origins(done: FinishedShard) -> list[list[int]]:
    runs: list[list[int]] = []
    for piece, tally in zip(done.pieces, done.record["pieces"], strict=True):
        first = piece.skipped + piece.samples.start
        if runs and runs[-1][0] == piece.file and runs[-1][1] + runs[-1][2] == first:
            runs[-1][2] += tally["samples"]
        elif tally["samples"]:
            runs.append([piece.file, first, tally["samples"]])
    return runs


def _keep_recipe(out: Path, recipe: Recipe) -> tuple[dict[str, Any], list[StoredFile]]:
    """Copies each `map` into the dataset, so that `like` can repeat it anywhere. Returns the manifest's entries."""
    fields, code = {}, dict[str, bytes]()
    for name, spec in sorted(recipe.fields.items()):
        fields[name] = spec.dump()
        if spec.map:
            folder = f"code/{functions.fingerprint(spec.map)}"
            fields[name]["map"] = f"{folder}/{Path(spec.map).name}"
            code |= {f"{folder}/{file}": text for file, text in functions.code_files(spec.map).items()}
    for path, text in code.items():
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(out / path) as temporary:
            temporary.write_bytes(text)
    grouping = {"group_by": recipe.group_by} if recipe.group_by else {}
    return {"fields": fields, **grouping}, [describe_file(out / path, path) for path in code]
