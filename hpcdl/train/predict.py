"""Runs a trained model over a dataset on all ranks. The leader writes what they find, batch by batch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Feed, Share
from hpcdl.data.manifest import read_manifest
from hpcdl.errors import HpcdlError
from hpcdl.spec.predict import PredictSpec
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.store.atomic import sync
from hpcdl.train import outputs
from hpcdl.train.control import Progress, Stopped, StopRequest
from hpcdl.train.framework import Framework
from hpcdl.train.group import Group
from hpcdl.train.inputs import data_folder, first_samples, open_split
from hpcdl.train.prediction_file import PredictionFile
from hpcdl.train.scoring import Scoring
from hpcdl.train.task import Task
from hpcdl.train.trained_model import Columns, TrainedModel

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
        self._model = TrainedModel(framework, Path(spec.model), self._card, samples)
        log.info("predicting on %s", self._model.device)
        self._scoring = Scoring(spec, self._model, self._datasets)
        self._progress = Progress(task.progress if group.leads else None, sum(map(len, self._datasets)))

    def run(self) -> None:
        group, path = self._group, self._out / "predictions.h5"
        table = PredictionFile(path, self._datasets) if group.leads else None
        done = 0
        for number, dataset in enumerate(self._datasets):
            first = done
            for share in self._feed(dataset, self._scoring.fields).epoch(self._batch_size, shuffle=False):
                found = self._predict(dataset, share) if len(share.indices) else {}
                for indices, columns in group.gather((share.indices, found)):
                    if table and columns:
                        table.write(first + indices, columns | table.origins(number, indices))
                done += share.total
                self._progress.show(f"{done:,} samples predicted", done)
                if group.sum([self._stop.asked(leader=group.leads)])[0]:
                    raise Stopped
        results = self._scoring.finish(group, self._out)
        warnings = [each for of_rank in group.gather(self._model.warnings) for each in of_rank]
        if table:
            table.close()
            sync(path)
            self._progress.show(f"{done:,} samples predicted", done, now=True)
            self._report(results, list(dict.fromkeys([*warnings, *self._scoring.warnings])))

    def _feed(self, dataset: Dataset, more: Sequence[str] = ()) -> Feed:
        return Feed(dataset, list(dict.fromkeys([*self._fields, *more])), self._group.rank, self._group.node_of_rank)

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

    def _predict(self, dataset: Dataset, share: Share) -> Columns:
        columns: Columns = {}
        for output in self._model.predict({name: share.arrays[name] for name in self._fields}, dataset.shapes):
            columns |= output.columns()
            self._scoring.add(dataset, share.indices, share.arrays, output)
        return columns

    def _report(self, results: dict[str, Any], warnings: list[str]) -> None:
        outputs.write_results(self._out, results, self._model.device, warnings)
        for warning in warnings:
            log.warning("%s", warning)
        log.info("predicted %s samples: %s", f"{results['samples']:,}", results["errors"] or "no targets to compare")
        for name, label in results.get("weights", {}).items():
            log.info(
                "the scores of %s are weighted by %s; unweighted: %s", name, label, results["errors_unweighted"][name]
            )
