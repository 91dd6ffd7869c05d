"""What a finished training leaves in its `out`."""

import json
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.data.dataset import open_dataset
from hpcdl.frameworks.keras import losses
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.model import MODEL_FILE
from hpcdl.frameworks.keras.prepare import Prepared
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.store.atomic import replacing, sync, write_record

CARD_FILE = "model.json"
"""How the model was connected to its data. `predict` reads it."""
METRICS_FILE = "metrics.jsonl"
_NOT_METRICS = {
    *("epoch", "learning_rate", "batch_size", "loss_scale", "staleness_mean", "staleness_max", "group_samples"),
    *("seconds", "samples_per_second", "flop_per_second"),
    *("data_seconds", "compute_seconds", "communication_seconds", "waiting_seconds"),
}


def metrics_of(line: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in line.items() if name not in _NOT_METRICS}


def describe(line: dict[str, Any], epochs: int) -> str:
    numbers = [f"{name} {value:.4g}" for name, value in metrics_of(line).items() if isinstance(value, float)]
    return " ".join([f"epoch {line['epoch']}/{epochs}", *numbers])


def append_metrics(out: Path, history: list[dict[str, Any]]) -> None:
    """Adds the last line, or all of them in a launch that has resumed."""
    path = out / METRICS_FILE
    lines = history[-1:] if path.exists() else history
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def code_digest(reference: str) -> str | None:
    file = Path(reference.rpartition(":")[0])
    return xxhash.xxh3_128(file.read_bytes()).hexdigest() if file.is_file() else None


def write_trained(out: Path, spec: TrainSpec, parts: Prepared, history: list[dict[str, Any]]) -> None:
    model, dataset = parts.replica.model, parts.dataset
    parts.replica.save(out / MODEL_FILE)
    sync(out / MODEL_FILE)
    with replacing(out / METRICS_FILE) as temporary:
        temporary.write_text("".join(json.dumps(line) + "\n" for line in history))
    stored = open_dataset(dataset.path, raw=True)
    rules = losses.class_rules(model)
    targets = keras.tree.flatten_with_path(parts.wiring.targets) if spec.targets else []
    card = {
        "spec": spec.dump(),
        "code": code_digest(spec.model),
        "xla": parts.replica.mode == "xla",
        "shapes": dataset.shapes,
        "dtypes": {name: dtype.name for name, dtype in stored.dtypes.items()},
        "inputs": parts.wiring.inputs,
        "targets": [{"output": path, "field": name, "classes": rules.get(path)} for path, name in targets if name],
        "normalization": {
            name: dataset.normalization[name] for name in field_names(spec.inputs) + field_names(spec.targets)
        },
    }
    write_record(out / CARD_FILE, card)
    write_record(out / "results.json", history[-1] | ({"warnings": parts.warnings} if parts.warnings else {}))
