"""Runs a trained model over a dataset on all ranks. The leader writes what they find, batch by batch."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset, open_dataset
from hpcdl.data.feed import Feed, Share
from hpcdl.data.manifest import read_manifest
from hpcdl.errors import HpcdlError
from hpcdl.spec.predict import PredictSpec
from hpcdl.spec.train import TrainSpec
from hpcdl.train import outputs
from hpcdl.train.control import Progress, Stopped, StopRequest
from hpcdl.train.framework import Framework
from hpcdl.train.group import Group
from hpcdl.train.inputs import data_folder, first_samples, pick
from hpcdl.train.model_dataset import find_description, find_training_data
from hpcdl.train.predict.cf_file import CfFile
from hpcdl.train.predict.cf_stores import NetcdfStore, ZarrStore
from hpcdl.train.predict.forecaster import Forecaster
from hpcdl.train.predict.geometry import geometry_of
from hpcdl.train.predict.lead_scores import LeadScores, lead_summary, lead_table
from hpcdl.train.predict.prediction_file import PredictedSamples, PredictionFile, PredictionWriter
from hpcdl.train.predict.scoring import Scoring
from hpcdl.train.predict.trained_model import Columns, TrainedModel, checked_fields, input_fields
from hpcdl.train.task import Task

log = logging.getLogger(__name__)


class Prediction:
    def __init__(self, framework: Framework, task: Task, group: Group, stop: StopRequest) -> None:
        self._out, self._group, self._stop = task.out, group, stop
        self._spec = spec = PredictSpec.model_validate(task.spec)
        self._card = card = outputs.read_card(spec.model)
        trained = TrainSpec.model_validate(card["spec"])
        self._batch_size = spec.batch_size or -(-trained.batch_sizes[1] // trained.accumulate)
        self._warnings: list[str] = []
        self._samples = self._open_samples()
        self._datasets = datasets = self._samples.datasets
        samples = first_samples(self._feed(datasets[0], checked_fields(card, datasets[0], spec.data)), group)
        self._model = model = TrainedModel(framework, Path(spec.model), card, samples)
        log.info("predicting on %s", model.device)
        self._forecasters = [Forecaster(model, dataset, spec.rollout) for dataset in datasets]
        self._scoring = Scoring(spec, model, self._samples)
        splits = [dataset.split for dataset in datasets]
        self._leads = LeadScores(self._scoring, splits, spec.rollout, group) if spec.rollout else None
        self._done, self._ticks = 0, 0
        self._progress = Progress(task.progress if group.leads else None, sum(map(len, datasets)))

    def run(self) -> None:
        group, steps = self._group, self._spec.rollout
        writer = self._open_writer() if group.leads else None
        if self._leads:
            self._score_climatology(self._leads)
        for number, (dataset, forecaster) in enumerate(zip(self._datasets, self._forecasters, strict=True)):
            feed = self._feed(dataset, [*forecaster.fields, *self._scoring.fields])
            for share in feed.epoch(self._batch_size, shuffle=False):
                has = self._samples.has(number, share.indices)
                own = share if has.all() else pick(share, np.flatnonzero(has).tolist())
                leads = self._predict(dataset, forecaster, own)
                for lead in range(steps or 1):
                    found = group.gather((own.indices, next(leads) if len(own.indices) else {}))
                    if writer and (found := [each for each in found if each[1]]):
                        columns = {name: np.concatenate([each[name] for _, each in found]) for name in found[0][1]}
                        writer.write(number, np.concatenate([indices for indices, _ in found]), lead, columns)
                    self._done += share.total * (lead + 1 == (steps or 1))
                    self._tick(f"{self._done:,} samples predicted" + f", lead {lead + 1}" * bool(steps))
        results = self._scoring.finish(group, self._out)
        leads_found = self._leads.finish() if self._leads else None
        warnings = [each for of_rank in group.gather(self._model.warnings) for each in of_rank]
        if writer:
            writer.close()
            if leads_found:
                self._add_leads(results, *leads_found)
            self._report(results, list(dict.fromkeys([*warnings, *self._scoring.warnings, *self._warnings])))

    def _open_samples(self) -> PredictedSamples:
        """With the samples that have no target yet, unless that would add rows to a plain predictions.h5."""
        spec, folder = self._spec, data_folder(self._spec.data)
        splits = [spec.split] if spec.split else list(read_manifest(folder)["splits"])
        datasets = [open_dataset(folder, split, forecasts=True) for split in splits]
        fields = checked_fields(self._card, datasets[0], spec.data)
        inputs = input_fields(self._card) or fields
        samples, complete = PredictedSamples(datasets, inputs), sum(each.complete for each in datasets)
        if not spec.rollout and spec.format == "hdf5" and all(each.complete for each in datasets):
            if left_out := samples.total - complete:
                self._warnings.append(
                    f"the last rows give {left_out:,} more sample{'s' * (left_out > 1)}, whose targets lie past the "
                    "end of the data. To forecast from them too, set `rollout` or `format`"
                )
            return PredictedSamples([open_dataset(folder, split) for split in splits], inputs)
        if not samples.total:
            raise HpcdlError(f"data: {spec.data} has too few rows for the model's inputs, {', '.join(inputs)}")
        return samples

    def _open_writer(self) -> PredictionWriter:
        spec, out = self._spec, self._out
        if spec.format == "hdf5":
            return PredictionFile(out / "predictions.h5", self._samples, spec.rollout)
        described, data = find_description(Path(spec.model), self._card), self._datasets[0].path
        geometry = {name: geometry_of(each["field"], data, described) for name, each in self._model.targets.items()}
        store = NetcdfStore(out / "predictions.nc") if spec.format == "netcdf" else ZarrStore(out / "predictions.zarr")
        known = {name: each for name, each in geometry.items() if each}
        return CfFile(store, self._samples, self._forecasters[0], self._model, known)

    def _feed(self, dataset: Dataset, fields: Sequence[str]) -> Feed:
        return Feed(dataset, list(dict.fromkeys(fields)), self._group.rank, self._group.node_of_rank)

    def _predict(self, dataset: Dataset, forecaster: Forecaster, share: Share) -> Iterator[Columns]:
        persistence = forecaster.persistence(share.arrays) if self._leads else {}
        for lead in forecaster.leads(share.indices, share.arrays):
            self._scoring.add(dataset, share.indices, lead)
            if self._leads:
                self._leads.add(dataset, lead, persistence)
            yield {name: values for output in lead.outputs for name, values in output.columns().items()}

    def _tick(self, text: str) -> None:
        """On all ranks."""
        self._progress.show(text, self._done)
        if self._group.sum([self._stop.asked(leader=self._group.leads)])[0]:
            raise Stopped

    def _score_climatology(self, leads: LeadScores) -> None:
        data, fields = self._datasets[0], self._scoring.targets.values()
        folder = find_training_data(Path(self._spec.model), self._card, data.path)
        training = open_dataset(folder, "train", raw=True) if folder else None
        if not training or any(training.shapes[name] != data.shapes[name] for name in fields):
            cause = "has another shape" if training else f"is no longer at {self._card['spec']['data']}"
            self._warnings.append(f"there is no climatology to compare with, as the training's data {cause}")
            return

        def tick() -> None:
            self._ticks += 1
            self._tick(f"working out the climatology, batch {self._ticks:,}")

        for number, (dataset, forecaster) in enumerate(zip(self._datasets, self._forecasters, strict=True)):
            if dataset.complete and forecaster.rollout:
                leads.add_climatology(dataset, forecaster.rollout, self._samples.indices(number), training, tick)

    def _add_leads(self, results: dict[str, Any], overall: dict[str, Any], by_split: dict[str, Any]) -> None:
        rollout, time = self._forecasters[0].rollout, read_manifest(self._datasets[0].path).get("time")
        assert rollout
        self._warnings += rollout.warnings
        results["leads"], results["step"] = overall, {"rows": rollout.rows}
        if time and "step" in time and "seconds" in time:
            results["step"]["seconds"] = round(rollout.rows * time["step"] * time["seconds"][0], 6)
        for split, leads in by_split.items():
            results["splits"][split]["leads"] = leads
        for name, leads in overall.items():
            if 0 in leads["starts"] and any(leads["starts"]):
                self._warnings.append(
                    f"the rollout is longer than the data, which has a truth for '{name}' only up to lead "
                    f"{np.flatnonzero(leads['starts'])[-1] + 1} of {len(leads['starts'])}; later leads are not scored"
                )

    def _report(self, results: dict[str, Any], warnings: list[str]) -> None:
        outputs.write_results(self._out, results, self._model.device, warnings)
        for warning in warnings:
            log.warning("%s", warning)
        summary, weights = f"{results['samples']:,} samples predicted", results.get("weights", {})
        errors = {name: each for name, each in results["errors"].items() if each}
        log.info("predicted %s samples: %s", f"{results['samples']:,}", errors or "no targets to compare")
        for name, label in weights.items():
            plain = results["errors_unweighted"][name]
            log.info("the scores of %s are weighted by %s; unweighted: %s", name, label, plain)
        for name, leads in results.get("leads", {}).items():
            if any(leads["starts"]):
                log.info("%s%s", "weighted " * (name in weights), "\n".join(lead_table(name, leads)))
                summary += f"; {'weighted ' * (name in weights)}{lead_summary(name, leads)}"
        self._progress.show(summary, self._done, now=True)
