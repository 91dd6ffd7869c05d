"""Runs a trained model over a dataset on all ranks. The leader writes what they find, batch by batch."""

import logging
import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Feed, Share
from hpcdl.data.manifest import read_manifest
from hpcdl.data.normalize import Normalizer
from hpcdl.errors import HpcdlError
from hpcdl.spec.train import PredictSpec, TrainSpec, field_names
from hpcdl.store.atomic import sync
from hpcdl.train import outputs, plain, scores
from hpcdl.train.comparison import Comparison, write_comparison
from hpcdl.train.control import Progress, Stopped, StopRequest
from hpcdl.train.framework import Framework
from hpcdl.train.group import Group
from hpcdl.train.inputs import data_folder, first_samples, open_split
from hpcdl.train.prediction_file import Columns, PredictionFile
from hpcdl.train.task import Task

log = logging.getLogger(__name__)


class Prediction:
    def __init__(self, framework: Framework, task: Task, group: Group, stop: StopRequest) -> None:
        self._out, self._group, self._stop = task.out, group, stop
        self._spec = spec = PredictSpec.model_validate(task.spec)
        self._card = outputs.read_card(spec.model)
        trained = TrainSpec.model_validate(self._card["spec"])
        self._batch_size = spec.batch_size or -(-trained.batch_sizes[1] // trained.accumulate)
        splits = [spec.split] if spec.split else list(read_manifest(data_folder(spec.data))["splits"])
        self._datasets = [open_split(spec.data, split) for split in splits]
        self._fields = self._check_fields(self._datasets[0])
        samples = first_samples(self._feed(self._datasets[0]), group)
        self._model = framework.make_predictor(Path(spec.model), self._card, samples)
        log.info("predicting on %s", self._model.device)
        self._comparison = Comparison()
        self._progress = Progress(task.progress if group.leads else None, sum(map(len, self._datasets)))

    def run(self) -> None:
        group, path = self._group, self._out / "predictions.h5"
        table = PredictionFile(path, self._datasets) if group.leads else None
        by_split: dict[str, dict[str, Counter]] = {}
        done = 0
        for number, dataset in enumerate(self._datasets):
            first, sums = done, by_split.setdefault(dataset.split, defaultdict(Counter))
            for share in self._feed(dataset).epoch(self._batch_size, shuffle=False):
                found = self._predict(dataset, share) if len(share.indices) else ({}, {})
                for indices, (columns, tallies) in group.gather((share.indices, found)):
                    if table and columns:
                        table.write(first + indices, columns | table.origins(number, indices))
                    for field, tally in tallies.items():
                        sums[field].update(tally)
                done += share.total
                self._progress.show(f"{done:,} samples predicted", done)
                if group.sum([self._stop.asked(leader=group.leads)])[0]:
                    raise Stopped
        comparisons = group.gather(self._comparison)
        if table:
            scored = write_comparison(self._out, comparisons)
            table.close()
            sync(path)
            self._progress.show(f"{done:,} samples predicted", done, now=True)
            self._report(by_split, scored)

    def _feed(self, dataset: Dataset) -> Feed:
        return Feed(dataset, self._fields, self._group.rank, self._group.node_of_rank)

    def _check_fields(self, dataset: Dataset) -> list[str]:
        inputs = field_names(self._card["inputs"])
        for name in inputs:
            if name not in dataset.shapes:
                raise HpcdlError(f"data: {self._spec.data} lacks the field '{name}', which the model takes")
        fields = [name for name in self._card["normalization"] if name in dataset.shapes]
        for name in fields:
            if dataset.normalization[name] != self._card["normalization"][name]:
                raise HpcdlError(
                    f"data: '{name}' in {self._spec.data} has other statistics or classes than the model was trained "
                    "with. Convert these files with `like:` set to the dataset of the training"
                )
        return fields

    def _predict(self, dataset: Dataset, share: Share) -> tuple[Columns, dict[str, Counter]]:
        result = self._model.predict(share.arrays)
        if not self._model.targets:
            return {"_".join(["output", *map(str, path)]): array for path, array in result.items()}, {}
        columns: Columns = {}
        tallies = {}
        for target in self._model.targets:
            field, rule = target["field"], target["classes"]
            name = field if field not in columns else "_".join([field, *map(str, target["output"])])
            values = result[tuple(target["output"])]
            shape = dataset.shapes.get(field, tuple(self._card["shapes"][field]))
            truth = share.arrays.get(field)
            if rule is not None:
                columns[name] = values
                values, truth = _classes_last(values, truth, target.get("class_axis", -1))
                columns[f"{name}_class"] = scores.classes_of(values, rule)
            elif values[0].size == math.prod(shape):
                precision = np.result_type(values.dtype, self._card["dtypes"][field], np.float32)
                values = self._in_source_units(field, values.reshape(-1, *shape)).astype(precision)
                truth = None if truth is None else self._in_source_units(field, truth)
            else:
                truth = None
            columns.setdefault(name, values)
            if truth is not None:
                tallies[name] = scores.tally(values, truth, rule)
                if rule is None:
                    self._comparison.add_values(name, dataset, share.indices, values, truth)
                else:
                    self._comparison.add_classes(name, dataset, field, values, truth, rule)
        return columns, tallies

    def _in_source_units(self, field: str, values: np.ndarray) -> np.ndarray:
        """By the model's own statistics, as the dataset may lack the field."""
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, values.shape[1:]).undo(values) if "normalize" in encoding else values

    def _report(self, by_split: dict[str, dict[str, Counter]], scored: dict[str, dict[str, Any]]) -> None:
        overall: dict[str, Counter] = defaultdict(Counter)
        splits = {}
        for dataset, sums in zip(self._datasets, by_split.values(), strict=True):
            splits[dataset.split] = {"samples": len(dataset), "errors": _errors(sums)}
            splits[dataset.split]["scores"] = scored.get(dataset.split, {})
            for field, tally in sums.items():
                overall[field].update(tally)
        results = {"samples": sum(map(len, self._datasets)), "errors": _errors(overall), "splits": splits}
        outputs.write_results(self._out, results, self._model.device, self._model.warnings)
        log.info("predicted %s samples: %s", f"{results['samples']:,}", results["errors"] or "no targets to compare")


def _errors(sums: dict[str, Counter]) -> dict[str, Any]:
    return {field: plain.finite(scores.errors(tally)) for field, tally in sums.items()}


def _classes_last(outputs: np.ndarray, truth: np.ndarray | None, axis: int) -> tuple[np.ndarray, np.ndarray | None]:
    """PyTorch has the classes on the second axis. One-hot targets have them where the outputs do."""
    is_one_hot = truth is not None and truth.shape == outputs.shape
    return np.moveaxis(outputs, axis, -1), np.moveaxis(truth, axis, -1) if truth is not None and is_one_hot else truth
