"""A `predict` step on its ranks. Each predicts and scores its own samples into parts, which then become one file."""

import logging
import shutil
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from hpcdl.data.dataset import open_dataset
from hpcdl.data.feed import Feed, read_ahead
from hpcdl.data.manifest import MANIFEST, read_manifest
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.spec.predict import PredictSpec
from hpcdl.store.atomic import read_record, write_record
from hpcdl.store.hashes import hash_file, hash_value
from hpcdl.train import outputs
from hpcdl.train.control import Progress, Stopped, StopRequest
from hpcdl.train.framework import Framework
from hpcdl.train.group import Group
from hpcdl.train.inputs import data_folder, first_samples
from hpcdl.train.model_dataset import find_description, find_training_data
from hpcdl.train.predict.assembly import OutputAssembly
from hpcdl.train.predict.cf_file import CfFile
from hpcdl.train.predict.climatology import Climatology
from hpcdl.train.predict.forecaster import Arrays
from hpcdl.train.predict.geometry import geometry_of
from hpcdl.train.predict.layout import FileLayout, check_names, create_hdf5
from hpcdl.train.predict.lead_scores import LeadScores
from hpcdl.train.predict.model_source import ModelSource
from hpcdl.train.predict.parts import PartReader, PartWriter, PredictedPart, find_parts
from hpcdl.train.predict.reporter import SAVE_INTERVAL, Reporter
from hpcdl.train.predict.samples import PredictedSamples, batches_of
from hpcdl.train.predict.scoring import Scoring
from hpcdl.train.predict.stores import PredictionStore, store_in
from hpcdl.train.predict.summary import log_results
from hpcdl.train.predict.totals import Totals
from hpcdl.train.predict.trained_model import input_fields
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_PARTS_OF_A_RANK = 32
"""The parts that a rank cuts its samples into, so that a kill costs about 3% of them at most."""
_REPORT_INTERVAL = 1.0
_BYTES_PER_READ, _BATCHES_PER_READ = 4 << 20, 64


class Prediction:
    """One rank of a predict step."""

    def __init__(self, framework: Framework, task: Task, group: Group, stop: StopRequest) -> None:
        self._out, self._group = task.out, group
        self._spec = spec = PredictSpec.model_validate(task.spec)
        self._source = source = ModelSource(Path(spec.model))
        self._batch_size = -(-(spec.batch_size or source.batch_size) // group.size)
        """The samples in one call of the model on one rank."""
        self._work = task.work / group.broadcast(_name_of_work(spec, source) if group.leads else None)
        self._samples, self._warnings = _open_samples(spec, source, data_folder(spec.data))
        datasets = self._samples.datasets
        feed = Feed(datasets[0], source.checked_fields(datasets[0], spec.data), group.rank, group.node_of_rank)
        self._model = model = source.load(framework, first_samples(feed, group))
        log.info("predicting on %s", model.device)
        if spec.format == "hdf5":
            check_names(list(model.targets), has_ragged=bool(datasets[0].ragged))
        self._forecasters = [source.forecaster(dataset, spec.rollout) for dataset in datasets]
        self._scoring = Scoring(spec, model, self._samples)
        self._leads = LeadScores(self._scoring, spec.rollout) if spec.rollout else None
        self._reporter = Reporter(group, Progress(task.progress if group.leads else None, self._samples.total), stop)

    def run(self) -> None:
        group, spec, total = self._group, self._spec, self._samples.total
        assembly, folder = OutputAssembly(self._work, self._reporter), self._work / "parts"
        store = store_in(assembly.folder, spec.format)
        parts = find_parts(folder, group)
        if not assembly.is_finished:
            self._reporter.done = sum(part.stop - part.start for part in parts)
            if self._reporter.done:
                log.info("%s of %s samples were predicted before", f"{self._reporter.done:,}", f"{total:,}")
            climatology = self._score_climatology(self._leads) if self._leads else Totals()
            parts = sorted([*parts, *chain(*group.all_gather(self._predict(folder, parts)))])
            if sum(part.stop - part.start for part in parts) < total:
                raise Stopped
            self._reporter.progress.expect("saving")
            reader = PartReader(folder, parts, group)
            assembly.fill(store, partial(self._create, store, reader), reader, total, spec.rollout)
            if group.leads:
                reader.totals.merge(climatology.dump())
                assembly.finish(self._write_results(assembly.folder, reader.totals))
            group.barrier()
        for part in parts[group.rank :: group.size]:
            (folder / part.name).unlink(missing_ok=True)
        group.barrier()
        fault_point("predict.assembled")
        if group.leads:
            shutil.rmtree(folder, ignore_errors=True)
            assembly.publish(self._out)
            self._reporter.progress.show(log_results(read_record(self._out / "results.json") or {}), total, now=True)

    def _predict(self, folder: Path, done: list[PredictedPart]) -> list[PredictedPart]:
        """Predicts what is left, and returns this rank's new parts.

        All ranks call it. They wait for each other only to report, about once a second.
        """
        group, reporter = self._group, self._reporter
        before = [range(part.start, part.stop) for part in done]
        runs = self._samples.share(before, self._batch_size, group.rank, group.node_of_rank)
        parts: list[PredictedPart] = []
        work, is_busy = self._write_parts(folder, runs, parts), True
        while is_busy:
            due, count, where = time.monotonic() + _REPORT_INTERVAL, 0, ""
            for lead, samples in work:
                count += samples
                if time.monotonic() >= due or reporter.has_unshared_stop:
                    where = f", lead {lead + 1}" * bool(self._spec.rollout)
                    break
            else:
                is_busy = False
            reporter.done += int(group.sum([count])[0])
            is_busy = reporter.report(f"{reporter.done:,} samples predicted{where}", flag=is_busy)
        return parts

    def _write_parts(self, folder: Path, runs: list[range], parts: list[PredictedPart]) -> Iterator[tuple[int, int]]:
        """Predicts the runs of rows, and adds the finished parts to `parts`.

        After each call of the model, it yields the lead and how many samples that call has finished.
        """
        size, leads = self._batch_size, self._spec.rollout or 1
        most = size * max(1, self._samples.total // (self._group.size * _PARTS_OF_A_RANK * size))
        for run in runs:
            split, writer, due = self._samples.split_of(run.start), None, 0.0
            dataset, forecaster = self._samples.datasets[split], self._forecasters[split]
            for rows, arrays in self._read(split, run):
                if not writer:
                    writer, due = PartWriter(folder, rows.start, most, leads), time.monotonic() + SAVE_INTERVAL
                indices = self._samples.indices(split, rows)
                persistence = forecaster.persistence(arrays) if self._leads else {}
                for lead in forecaster.leads(indices, arrays):
                    self._scoring.add(writer.totals, dataset, indices, lead)
                    if self._leads:
                        self._leads.add(writer.totals, dataset, lead, persistence)
                    writer.write(rows, lead.number, lead.columns())
                    yield lead.number, len(rows) * (lead.number + 1 == leads)
                fault_point("predict.batch", row=rows.start)
                is_full = len(writer.rows) >= most or rows.stop == run.stop
                if is_full or time.monotonic() >= due or self._reporter.stopping:
                    writer.totals.notes |= {("warning", text): True for text in self._source.warnings}
                    parts.append(writer.close())
                    self._reporter.count_saved()
                    writer = None
                if self._reporter.stopping:
                    return

    def _read(self, split: int, run: range) -> Iterator[tuple[range, Arrays]]:
        """The batches of a run, read ahead in the background, and small ones many at a time."""
        dataset, size = self._samples.datasets[split], self._batch_size
        fields = dataset.sources_of([*self._forecasters[split].fields, *self._scoring.fields])
        batch_bytes = size * sum(map(dataset.sample_bytes, fields))
        reads = list(batches_of(run, size * max(1, min(_BYTES_PER_READ // max(1, batch_bytes), _BATCHES_PER_READ))))

        def read(number: int) -> list[tuple[range, Arrays]]:
            rows = reads[number]
            arrays, batches = dataset.take(self._samples.indices(split, rows), fields), list(batches_of(rows, size))
            cuts = pairwise([0, *(batch.stop - rows.start for batch in batches)])
            return [
                (batch, {name: array[low:high] for name, array in arrays.items()})
                for batch, (low, high) in zip(batches, cuts, strict=True)
            ]

        return read_ahead(read, range(len(reads)))

    def _score_climatology(self, leads: LeadScores) -> Totals:
        """The climatology's sums for all targets and splits. All ranks call it."""
        data, totals = self._samples.datasets[0], Totals()
        if not self._source.has_one_training_set:
            self._warnings.append(
                "there is no climatology to compare with, as the members were trained on different data"
            )
            return totals
        folder = find_training_data(self._source.folder, self._source.card, data.path)
        training = open_dataset(folder, "train", raw=True) if folder else None
        if not training or any(training.shapes[name] != data.shapes[name] for name in self._scoring.targets.values()):
            cause = "has another shape" if training else f"is no longer at {self._source.card['spec']['data']}"
            self._warnings.append(f"there is no climatology to compare with, as the training's data {cause}")
            return totals
        for split, (dataset, forecaster) in enumerate(zip(self._samples.datasets, self._forecasters, strict=True)):
            for number, name in enumerate(self._scoring.targets):
                if dataset.complete and forecaster.rollout:
                    file = self._work / f"climatology-{split}-{number}.npz"
                    errors = leads.errors_of(Climatology(training, dataset, name, self._reporter, file), dataset, name)
                    starts = self._samples.indices(split)
                    leads.add_climatology(totals, dataset, name, errors, forecaster.rollout, starts)
        return totals

    def _create(self, store: PredictionStore, reader: PartReader) -> FileLayout:
        """Creates the file, on the leader.

        It opens the whole dataset, since its node may hold only some of the shards.
        """
        spec, data = self._spec, Path(self._spec.data)
        samples, _ = _open_samples(spec, self._source, data)
        if spec.format == "hdf5":
            return create_hdf5(store, samples, reader.columns, spec.rollout)
        described = find_description(self._source.folder, self._source.card)
        geometry = {name: geometry_of(each["field"], data, described) for name, each in self._model.targets.items()}
        known = {name: each for name, each in geometry.items() if each}
        return CfFile(store, samples, self._forecasters[0], self._model, known).create(reader.columns)

    def _write_results(self, folder: Path, totals: Totals) -> list[str]:
        """Writes results.json and comparison.json, and returns their names."""
        results, comparison = self._scoring.describe(totals)
        warnings = [*(str(text) for (text,), _ in totals.noted("warning")), *self._scoring.warnings, *self._warnings]
        if self._leads and (rollout := self._forecasters[0].rollout):
            warnings += rollout.warnings + self._leads.add_to_results(results, totals)
            results["step"], axis = {"rows": rollout.rows}, read_manifest(self._samples.datasets[0].path).get("time")
            if axis and "step" in axis and "seconds" in axis:
                results["step"]["seconds"] = round(rollout.rows * axis["step"] * axis["seconds"][0], 6)
        results |= {"members": len(self._source.folders)} if self._source.is_ensemble else {}
        write_record(folder / "comparison.json", comparison)
        outputs.write_results(folder, results, self._model.device, list(dict.fromkeys(warnings)))
        return ["comparison.json", "results.json"]


def _open_samples(spec: PredictSpec, source: ModelSource, folder: Path) -> tuple[PredictedSamples, list[str]]:
    """The samples to predict, and warnings.

    Those that have no target yet are included, unless that would add rows to a plain predictions.h5.
    """
    splits = [spec.split] if spec.split else list(read_manifest(folder)["splits"])
    datasets = [open_dataset(folder, split, forecasts=True) for split in splits]
    fields = source.checked_fields(datasets[0], spec.data)
    inputs = input_fields(source.card) or fields
    samples = PredictedSamples(datasets, inputs)
    if not samples.total:
        raise HpcdlError(f"data: {spec.data} has too few rows for the model's inputs, {', '.join(inputs)}")
    if spec.rollout or spec.format != "hdf5" or not all(each.complete for each in datasets):
        return samples, []
    plain = PredictedSamples([open_dataset(folder, split) for split in splits], inputs)
    left_out = samples.total - plain.total
    warning = (
        f"the last rows give {left_out:,} more sample{'s' * (left_out > 1)}, whose targets lie past the "
        "end of the data. To forecast from them too, set `rollout` or `format`"
    )
    return plain, [warning] if left_out else []


def _name_of_work(spec: PredictSpec, source: ModelSource) -> str:
    """A name for the work folder that changes with the model, the data and the keys.

    After `--keep`, a step may resume with others, and must not mix its parts with the old ones.
    """
    read_manifest(Path(spec.data))
    own = (sorted([*model.glob("model.*"), *model.glob("code/**/*.py")]) for model in source.folders.values())
    files = [Path(spec.data, MANIFEST), *chain(*own)]
    keys = spec.model_dump(mode="json", exclude={"model", "data", "batch_size"}, exclude_defaults=True)
    return f"prediction-{hash_value([keys, [hash_file(file) for file in files if file.is_file()]])[:12]}"
