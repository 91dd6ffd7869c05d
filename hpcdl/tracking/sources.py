"""Finds what a step has to send: its own metrics, or those of each of its trials, members or items."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpcdl.engine.provenance import HiddenValue, NoValue, RunProvenance, set_keys
from hpcdl.spec.ensemble import member_keys
from hpcdl.spec.space import with_point
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.search.trial_store import TRIALS_FILE
from hpcdl.store.atomic import read_record
from hpcdl.store.flatten import flatten
from hpcdl.store.hashes import hash_value
from hpcdl.store.json_files import METRICS_FILE, RESULTS_FILE, read_lines
from hpcdl.store.records import Attempt, TaskRecord
from hpcdl.store.run_dir import lineage_of
from hpcdl.tracking.metrics_files import numbers_in, read_results, rows_of, without_secrets
from hpcdl.tracking.tracker import TrackedRun, TrackedState
from hpcdl.train.outputs import metrics_of

_STEP_STATES: dict[str, TrackedState] = {"done": "done", "failed": "failed", "cancelled": "cancelled"}
_TRIAL_STATES: dict[str, TrackedState] = {"complete": "done", "pruned": "pruned"}


@dataclass(frozen=True)
class MetricsSource:
    """A folder with the metrics of one tracked run."""

    name: str
    folder: Path
    state: TrackedState
    identity: Any
    """What tells this source from another of the same name in the step's lineage."""
    params: Callable[[], dict[str, Any]]
    started: float | None = None
    results: Mapping[str, float] = field(default_factory=dict)


class StepSources:
    def __init__(self, run: RunProvenance, name: str, attempt: Attempt) -> None:
        """`attempt` must have a version."""
        self._run, self._name, self._attempt = run, name, attempt
        self._step = run.view.folder.step(name)
        self._version = self._step.version(attempt.version or "")
        self._state = _STEP_STATES.get(run.view.steps[name].state, "running")
        self._resolved = TaskRecord.require(self._step.attempt(attempt).task).step
        self._is_training = "train" in self._resolved.spec or "train" in self._resolved.spec.get("search", ())
        attempts = [each for each in run.view.steps[name].attempts if each.version]
        self._origin = next(each.token for each in attempts if lineage_of(each.version or "") == self._version.lineage)
        """The token of the lineage's first attempt. It is random, so no other run directory has it."""
        self._started = next((each.started for each in attempts if each.version == attempt.version and each.started), 0)

    def find(self) -> Iterable[MetricsSource]:
        if "search" in self._resolved.spec:
            return self._trials()
        if self._resolved.items is not None:
            return self._items()
        return () if self._resolved.kind == "convert" else self._whole_step()

    def stamp(self, source: MetricsSource) -> str:
        """A hash that changes whenever the source may have something new to send. It reads no file."""
        stats = [path.stat() for name in (METRICS_FILE, RESULTS_FILE) if (path := source.folder / name).is_file()]
        return hash_value([self._origin, source.identity, source.state, [(s.st_size, s.st_mtime_ns) for s in stats]])

    def read(self, source: MetricsSource) -> TrackedRun | None:
        """The source as a tracked run, or None while it has nothing to show."""
        secrets, started = self._run.secrets, source.started or self._started or self._attempt.submitted
        lines = {at: without_secrets(line, secrets) for at, line in read_lines(source.folder / METRICS_FILE).items()}
        rows = rows_of(lines, started, is_training=self._is_training)
        has_results = source.state in ("done", "pruned")
        results = numbers_in(secrets.hide_in(read_results(source.folder / RESULTS_FILE))) if has_results else {}
        results = {**source.results, **results}
        if not (rows or results or (source.state == "failed" and source.name != self._name)):
            return None
        # Work that started over and gave other numbers is another run, or one curve would be made of two.
        beginning = (metrics_of(rows[0].values) if self._is_training else rows[0].values) if rows else results
        key = hash_value([self._origin, source.name, source.identity, beginning])[:20]
        params = secrets.hide_in(self._run.portable(source.params()))
        return TrackedRun(key, source.name, self._name, source.state, started, params, rows, results)

    def _whole_step(self) -> Iterator[MetricsSource]:
        if self._state == "done":
            yield MetricsSource(self._name, self._step.out, "done", self._version.id, lambda: self._keys)
            return
        earlier = self._step.attempt(self._attempt).earlier_outs()
        for folder in _newest({self._name: [*self._version.outs(), *earlier]}).values():
            yield MetricsSource(self._name, folder, self._state, self._version.id, lambda: self._keys)

    def _items(self) -> Iterator[MetricsSource]:
        items, out = (read_record(self._version.items) or {}).get("items", {}), self._version.lasting_out
        finished = {name: out / name for name in (os.listdir(out) if out.is_dir() else ()) if name in items}
        tries: dict[str, list[Path]] = {}
        for folder in self._version.work.glob("*/[0-9]*/"):
            if folder.name in items and folder.name not in finished and not folder.is_symlink():
                tries.setdefault(folder.name, []).append(folder)
        unfinished: TrackedState = "failed" if self._state == "done" else self._state
        for name, folder in sorted((_newest(tries) | finished).items()):
            if (folder / METRICS_FILE).is_file():
                item, state = items[name], "done" if name in finished else unfinished
                params = partial(self._item_params, item["values"])
                yield MetricsSource(f"{self._name}/{name}", folder, state, item["fingerprint"], params)

    def _trials(self) -> Iterator[MetricsSource]:
        out, work = self._version.lasting_out, self._version.work
        ended = {f"{trial['trial']:04}": trial for trial in read_lines(out / TRIALS_FILE).values()}
        for name, trial in ended.items():
            yield self._trial(trial, out / "trials" / name, _TRIAL_STATES.get(trial["state"], "failed"))
        tries: dict[str, list[Path]] = {}
        for folder in work.glob("*/out-*/"):  # of a command
            tries.setdefault(folder.parent.name, []).append(folder)
        for folder in self._step.attempt(self._attempt).scratch.glob("search/*/out"):  # of a training
            if task := read_record(folder.with_name("task.json")):
                tries.setdefault(Path(task["work"]).name, []).append(folder)
        for name, folder in _newest({name: folders for name, folders in tries.items() if name not in ended}).items():
            if begun := read_record(work / name / "begun.json"):
                yield self._trial(begun, folder, self._state)

    def _trial(self, trial: dict[str, Any], folder: Path, state: TrackedState) -> MetricsSource:
        name, params = f"{self._name}/{trial['trial']:04}", partial(self._trial_params, trial["params"])
        results = numbers_in({self._keys["search.metric"]: trial.get("value")})
        return MetricsSource(name, folder, state, trial["params"], params, trial.get("started"), results)

    @cached_property
    def _keys(self) -> dict[str, Any]:
        """The workflow's params, and the step's keys and references without the hidden ones."""
        keys = dict(flatten(self._run.run.workflow.params, "params")) if self._run.run.workflow.params else {}
        for key, value in (self._run.of_step(self._name).keys or {}).items():
            if not isinstance(value, HiddenValue | NoValue):
                keys[key[2:-1] if key.startswith("$(") else key] = value
        return keys

    def _item_params(self, item: dict[str, Any]) -> dict[str, Any]:
        params = self._keys | dict(flatten(item, "item"))
        if not (template := self._resolved.spec.get("train")):
            return params
        return _with_training(params, "train.", member_keys(template, self._resolved.values, item))

    def _trial_params(self, point: dict[str, Any]) -> dict[str, Any]:
        params = {key: value for key, value in self._keys.items() if not key.startswith("search.space.")}
        params |= flatten(point, "trial")
        shared = self._resolved.spec["search"].get("train")
        return _with_training(params, "search.train.", with_point(shared, point)) if shared else params


def _with_training(params: dict[str, Any], shared: str, train: dict[str, Any]) -> dict[str, Any]:
    """The params with one training's keys, named as a `train` step's are, in place of those under `shared`."""
    own = dict(flatten(train))
    with suppress(ValidationError):  # such a trial has crashed
        own = set_keys(TrainSpec.model_validate(train))
    others = {key: value for key, value in params.items() if not key.startswith(shared)}
    return others | {f"train.{key}": value for key, value in own.items()}


def _newest(tries: Mapping[str, list[Path]]) -> dict[str, Path]:
    """For each name, the folder whose metrics were written last, if any has some."""
    times = {}
    for folder in (folder for folders in tries.values() for folder in folders):
        with suppress(FileNotFoundError, NotADirectoryError):  # a job may move it at any time
            times[folder] = (folder / METRICS_FILE).stat().st_mtime_ns
    written = {name: [folder for folder in folders if folder in times] for name, folders in tries.items()}
    return {name: max(folders, key=times.__getitem__) for name, folders in written.items() if folders}
