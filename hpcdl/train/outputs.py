"""The files that a training leaves in its `out`: metrics, results and the description of the model."""

import json
import logging
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import field_names
from hpcdl.store.atomic import read_record, replacing, write_record
from hpcdl.store.json_files import METRICS_FILE
from hpcdl.train import early_stopping
from hpcdl.train.context import Context
from hpcdl.train.model_dataset import keep_description, rows_of_targets

log = logging.getLogger(__name__)

CARD_FILE = "model.json"
"""The model's card, which says how it was connected to its data. `predict` reads it."""
NOT_METRICS = {
    *("epoch", "learning_rate", "batch_size", "rollout", "loss_scale"),
    *("staleness_mean", "staleness_max", "group_samples"),
    *("seconds", "samples_per_second", "flop_per_second"),
    *("data_seconds", "compute_seconds", "communication_seconds", "waiting_seconds"),
}


def metrics_of(line: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in line.items() if name not in NOT_METRICS}


def describe(line: dict[str, Any], epochs: int) -> str:
    numbers = [f"{name} {value:.4g}" for name, value in metrics_of(line).items() if isinstance(value, float)]
    return " ".join([f"epoch {line['epoch']}/{epochs}", *numbers])


def append_metrics(out: Path, history: list[dict[str, Any]]) -> None:
    """Adds the history's last line to metrics.jsonl, or all lines in a launch that has resumed."""
    path = out / METRICS_FILE
    lines = history[-1:] if path.exists() else history
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def code_digest(reference: str) -> str | None:
    file = Path(reference.rpartition(":")[0])
    return xxhash.xxh3_128(file.read_bytes()).hexdigest() if file.is_file() else None


def read_card(folder: str) -> dict[str, Any]:
    """Reads the model.json of a train step's output."""
    card = read_record(Path(folder) / CARD_FILE)
    if card is None:
        raise HpcdlError(f"model: {folder} is not the output of a train step: it has no {CARD_FILE}")
    return {"framework": "keras"} | card


def write_trained(context: Context) -> None:
    """Writes the model, its card, its metrics and its results.

    The ranks that save call it, and the chief must be able to use all variables.
    """
    out, spec, learner, history = context.task.out, context.spec, context.learner, context.loop.history
    results = history[-1]
    best = early_stopping.best_epoch(spec.early_stopping, history) if spec.early_stopping and context.group.chief else 0
    if best := context.group.broadcast(best) if context.is_sharded else best:
        learner.variables.write(context.best_weights)
        results = history[best - 1] | {"epochs_trained": len(history)}
        log.info("the model has the weights of epoch %d", best)
        context.progress.show(f"best {describe(results, spec.epochs)}", context.steps_done, now=True)
        context.progress.expect("saving")
    exported = learner.export(out)
    if not context.group.chief:
        return
    dataset = learner.data.dataset
    fields = dataset.sources_of(field_names(spec.inputs) + field_names(spec.targets)) or list(dataset.shapes)
    card = {
        "spec": spec.dump(),
        "framework": framework_of(spec),
        "code": code_digest(spec.model),
        "shapes": dataset.shapes,
        "dtypes": {name: dtype.name for name, dtype in open_dataset(dataset.path, raw=True).dtypes.items()},
        "normalization": {name: dataset.normalization[name] for name in fields},
        "dataset": keep_description(dataset.path, spec.data, out, context.task.kept_at or out),
    }
    if rows := rows_of_targets(dataset, field_names(spec.inputs), field_names(spec.targets)):
        card["rows"] = rows
    write_record(out / CARD_FILE, card | exported)
    with replacing(out / METRICS_FILE) as temporary:
        temporary.write_text("".join(json.dumps(line) + "\n" for line in history))
    write_results(out, results, learner.device, learner.warnings)


def write_results(out: Path, results: dict[str, Any], device: str, warnings: list[str]) -> None:
    write_record(out / "results.json", results | {"device": device} | ({"warnings": warnings} if warnings else {}))
