"""MLflow as a tracker. A workflow is an experiment, and a run's tags say how much of it has been sent."""

import os
import re
import time
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, ViewType

from hpcdl.faults import fault_point
from hpcdl.spec.scalars import as_text
from hpcdl.store.hashes import hash_value
from hpcdl.tracking.tracker import TrackedRun, TrackedState, TrackerSetup

_KEY, _STATE, _ROWS = "hpcdl.key", "hpcdl.state", "hpcdl.rows"
_UNDERWAY = "sending"
"""Stands in the tag for the number of rows during a sending, so that after a kill the points are compared."""
_MOST_METRICS, _MOST_PARAMS, _LONGEST_NAME, _LONGEST_VALUE = 1000, 100, 240, 6000
_STATUSES = {"running": "RUNNING", "done": "FINISHED", "failed": "FAILED"}


class MlflowTracker:
    def __init__(self, setup: TrackerSetup) -> None:
        self._setup, self._client = setup, MlflowClient(setup.spec.mlflow)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or setup.workflow
        experiment = self._client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "deleted":
            raise RuntimeError(f"the experiment {name} was deleted; restore it, or set MLFLOW_EXPERIMENT_NAME")
        self._experiment = experiment.experiment_id if experiment else self._client.create_experiment(name)

    def send(self, run: TrackedRun) -> int:
        there = self._find(run.key) or self._create(run)
        tags, run_id = there.data.tags, there.info.run_id
        sent = int(tags[_ROWS]) if tags.get(_ROWS, "").isdecimal() else None
        if there.info.lifecycle_stage == "deleted":
            return 0
        if sent is not None and sent >= len(run.rows) and tags.get(_STATE) == run.state:
            return 0
        metrics = self._lacking(run, there, sent)
        self._client.set_tag(run_id, _ROWS, _UNDERWAY)
        params = [Param(_name(key), as_text(value)[:_LONGEST_VALUE]) for key, value in run.params.items()]
        params = [param for param in params if param.key not in there.data.params] if sent is None else []
        for start in range(0, len(params), _MOST_PARAMS):
            self._client.log_batch(run_id, params=params[start : start + _MOST_PARAMS], synchronous=True)
        for start in range(0, len(metrics), _MOST_METRICS):
            self._setup.progressed()
            self._client.log_batch(run_id, metrics=metrics[start : start + _MOST_METRICS], synchronous=True)
            fault_point("track.sent", tracker="mlflow")
        self._set_state(run_id, run.state, run.rows[-1].time if run.rows else run.started)
        self._client.set_tag(run_id, _ROWS, str(max(len(run.rows), sent or 0)))
        return len(metrics)

    def end(self, key: str, state: TrackedState) -> None:
        if (there := self._find(key)) and there.info.lifecycle_stage != "deleted":
            self._set_state(there.info.run_id, state, time.time())

    def _find(self, key: str) -> Any:
        found = self._client.search_runs([self._experiment], f"tags.`{_KEY}` = '{key}'", ViewType.ALL)
        return found[0] if found else None

    def _create(self, run: TrackedRun) -> Any:
        tags = {_KEY: run.key, "hpcdl.step": run.step, "hpcdl.dir": str(self._setup.run_dir)}
        return self._client.create_run(self._experiment, _milliseconds(run.started), tags, run.name)

    def _lacking(self, run: TrackedRun, there: Any, sent: int | None) -> list[Metric]:
        held: set[tuple[str, int]] = set()
        for name in there.data.metrics if sent is None else ():
            self._setup.progressed()
            held.update((name, point.step) for point in self._client.get_metric_history(there.info.run_id, name))
        names = {name: _name(name) for name in {name for row in run.rows for name in row.values}}
        metrics = [
            Metric(names[name], value, _milliseconds(row.time), row.step)
            for row in run.rows[sent or 0 :]
            for name, value in row.values.items()
            if (names[name], row.step) not in held
        ]
        results = {_name(f"results/{name}"): value for name, value in run.results.items()}
        when = _milliseconds(run.started)
        return metrics + [
            Metric(name, value, when, 0) for name, value in results.items() if name not in there.data.metrics
        ]

    def _set_state(self, run_id: str, state: TrackedState, when: float) -> None:
        status = _STATUSES.get(state, "KILLED")
        if state == "running":
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status, _milliseconds(when))
        self._client.set_tag(run_id, _STATE, state)


def _name(name: str) -> str:
    """A metric's name with only what MLflow accepts. A name that had to change ends in a hash, to stay unique."""
    plain = "/".join(part.lstrip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/"))
    return name if plain == name else f"{plain[:_LONGEST_NAME]}-{hash_value(name)[:4]}"


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
