"""What a train step's output keeps of its dataset: all that `like` needs, and a way to find the samples again."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import MANIFEST, Manifest, find_manifest, read_manifest, stored_files
from hpcdl.store.atomic import replacing, write_record

FOLDER = "dataset"
_SAMPLES_COMPARED = 256


def keep_description(dataset: Path, given_as: str, out: Path, kept_at: Path) -> dict[str, str]:
    """Copies the dataset without its samples into `out`, and returns its entry for model.json.

    `dataset` may be a staged copy of `given_as`.
    """
    manifest = read_manifest(dataset)
    described: Manifest = {**manifest, "splits": {"train": {"samples": 0, "shards": []}}}
    (out / FOLDER).mkdir(exist_ok=True)
    for file in stored_files(described):
        (out / FOLDER / file["path"]).parent.mkdir(parents=True, exist_ok=True)
        with replacing(out / FOLDER / file["path"]) as temporary:
            shutil.copyfile(dataset / file["path"], temporary)
    write_record(out / FOLDER / MANIFEST, dict(described))
    return {"path": os.path.relpath(os.path.realpath(given_as), kept_at.resolve()), "digest": _digest(manifest)}


def rows_of_targets(dataset: Dataset, inputs: Sequence[str], targets: Sequence[str]) -> dict[str, str]:
    """For each ragged target, an input with as many rows in the samples compared. It tells a prediction's lengths."""
    holdings = dataset._holdings()
    runs = holdings[1][holdings[0]].tolist() if holdings else [(0, len(dataset))]
    if not (ragged := [name for name in dataset.sources_of([*inputs, *targets]) if name in dataset.ragged]) or not runs:
        return {}
    start, count = runs[0]
    indices = start + np.unique(np.linspace(0, count - 1, _SAMPLES_COMPARED).astype(np.int64))
    lengths = {name: dataset.lengths(name, indices).tobytes() for name in ragged}
    # Of several, the first counts, and edges only if nothing else fits.
    given = sorted(
        (name for name in dataset.sources_of(inputs) if name in lengths), key=lambda name: bool(dataset.ragged[name])
    )
    return {target: name for target in targets for name in reversed(given) if lengths[name] == lengths.get(target)}


def find_description(model: Path, card: Mapping[str, Any]) -> Path | None:
    """A folder that serves as `like` for a model. An older model has none of its own, and needs its dataset."""
    return model / FOLDER if (model / FOLDER / MANIFEST).is_file() else find_training_data(model, card)


def find_training_data(model: Path, card: Mapping[str, Any], *candidates: Path) -> Path | None:
    """The dataset whose split `train` the model was trained on. Any dataset may have a split of that name."""
    kept, places = card.get("dataset"), [Path(card["spec"]["data"])]
    for folder in [*candidates, model.resolve() / kept["path"], *places] if kept else places:
        if (manifest := find_manifest(folder)) and "train" in manifest["splits"]:
            encodings = {name: field["encoding"] for name, field in manifest["fields"].items()}
            if _digest(manifest) == kept["digest"] if kept else card["normalization"].items() <= encodings.items():
                return folder
    return None


def _digest(manifest: Manifest) -> str:
    checksums = [shard["xxh3"] for shard in manifest["splits"]["train"]["shards"]]
    return xxhash.xxh3_128_hexdigest(json.dumps(checksums).encode())
