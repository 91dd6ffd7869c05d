"""Sends what is new in a run to one tracker, once. It is a process of its own, which ends itself if the tracker hangs.

python -m hpcdl.tracking.sender DIR TRACKER follow|sync    prints a `SendingOutcome` as its last line
"""

import gc
import importlib
import math
import os
import signal
import sys
import time
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec

from pydantic import Field

from hpcdl.engine.provenance import RunProvenance
from hpcdl.engine.status import view_run
from hpcdl.errors import HpcdlError
from hpcdl.store.hashes import hash_value
from hpcdl.store.lease import lease
from hpcdl.store.records import Record
from hpcdl.store.run_dir import RunDir
from hpcdl.store.secrets import Secrets
from hpcdl.tracking.processes import SendingOutcome
from hpcdl.tracking.sources import MetricsSource, StepSources
from hpcdl.tracking.tracker import TrackedState, Tracker, TrackerSetup

_CLASSES = {"mlflow": "MlflowTracker", "tensorboard": "TensorBoardTracker", "wandb": "WandbTracker"}
_PLACE_VARIABLES = {"wandb": ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY"), "mlflow": ("MLFLOW_EXPERIMENT_NAME",)}
_CREDENTIALS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "WANDB_API_KEY")
_ENDS: dict[str, TrackedState] = {"failed": "failed", "cancelled": "cancelled"}
_OWN_WORK_TIME = 600
"""The seconds allowed for work that does not depend on the tracker: reading the run, and importing libraries."""
_SAVE_EVERY = 5.0
_MOST_FAILURES = 3


class SentRun(Record):
    step: str
    stamp: str
    key: str
    is_open: bool


class SentRecord(Record):
    """What a tracker is known to have, to spare it questions. If this record is lost, no point is sent twice."""

    place: str = ""
    steps: dict[str, str] = Field(default_factory=dict)
    """The steps that have been sent in full, with their commits."""
    runs: dict[str, SentRun] = Field(default_factory=dict)


class Sender:
    def __init__(self, folder: RunDir, name: str, *, follows: bool) -> None:
        self._run, self._name, self._follows = RunProvenance(view_run(folder)), name, follows
        self._spec, self._record_file = self._run.run.workflow.track, folder.sent(name)
        variables = [os.environ.get(variable) for variable in _PLACE_VARIABLES.get(name, ())]
        place = hash_value([getattr(self._spec, name), self._run.view.plan.name, variables])
        self._record = SentRecord(place=place)
        with suppress(HpcdlError):
            if (stored := SentRecord.read(self._record_file)) and stored.place == place:
                self._record = stored
        # `sync` also fills a store that was emptied. W&B cannot be asked without starting each run again.
        self._trusts_record = follows or name == "wandb"
        self._saved_at, self._failures = time.monotonic(), 0
        self.outcome, self.secrets = SendingOutcome(), self._run.secrets

    def send(self) -> None:
        if self._name not in self._spec.trackers:  # a later plan has turned it off, and its library has default places
            return
        try:
            for step in dict.fromkeys([*self._run.view.steps, *(sent.step for sent in self._record.runs.values())]):
                try:
                    self._send_step(step)
                except HpcdlError as error:  # a damaged record, which need not keep the other steps back
                    self.outcome.problem = self.outcome.problem or str(error)
        finally:
            self._save()

    def _send_step(self, step: str) -> None:
        signal.alarm(_OWN_WORK_TIME)
        view, record = self._run.view.steps.get(step), self._record
        commit = self._run.view.folder.step(step).read_state().commit if view and view.state == "done" else None
        if commit and self._trusts_record and record.steps.get(step) == commit.id:
            return
        record.steps.pop(step, None)
        attempt, is_whole = self._run.attempt_of(step) if view else None, True
        if attempt and attempt.version:
            sources = StepSources(self._run, step, attempt)
            for source in sources.find():
                is_whole &= self._send_source(step, sources, source)
        if is_whole and (not view or view.state not in ("waiting", "queued", "running")):
            for sent in [sent for sent in record.runs.values() if sent.step == step and sent.is_open]:
                self._end(sent, _ENDS.get(view.state if view else "", "replaced"))
        if commit and is_whole:
            record.steps[step] = commit.id

    def _send_source(self, step: str, sources: StepSources, source: MetricsSource) -> bool:
        """Sends what is new in one source. Returns whether the tracker now has all of it."""
        if source.state == "running" and self._waits_for_the_end:
            return False
        sent = self._record.runs.get(source.name)
        try:
            stamp = sources.stamp(source)
            if sent and sent.stamp == stamp and self._trusts_record:
                return True
            run = sources.read(source)
        except FileNotFoundError:  # its job has just moved it
            return False
        if run is None:
            return True
        if sent and sent.is_open and sent.key != run.key:
            self._end(sent, "replaced")
        tracker = self._tracker
        self._await_answer()
        try:
            points = tracker.send(run)
        except Exception as error:
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                raise
            self.outcome.problem = self.outcome.problem or f"{source.name}: {_describe(error, self.secrets)}"
            return False
        signal.alarm(_OWN_WORK_TIME)
        self._failures = 0
        self.outcome.points += points
        self.outcome.runs += bool(points)
        self._record.runs[source.name] = SentRun(step=step, stamp=stamp, key=run.key, is_open=run.state == "running")
        if time.monotonic() > self._saved_at + _SAVE_EVERY:
            self._save()
        return True

    def _save(self) -> None:
        self._record_file.parent.mkdir(exist_ok=True)
        self._record.write(self._record_file, durable=False)
        self._saved_at = time.monotonic()

    def _end(self, sent: SentRun, state: TrackedState) -> None:
        tracker = self._tracker
        self._await_answer()
        tracker.end(sent.key, state)
        sent.is_open, sent.stamp = False, ""

    @property
    def _waits_for_the_end(self) -> bool:
        """Whether unfinished runs are held back. Offline, each sending to W&B would add a folder."""
        return self._follows and self._name == "wandb" and os.environ.get("WANDB_MODE") in ("offline", "dryrun")

    @cached_property
    def _tracker(self) -> Tracker:
        """The tracker's client. It is made when first needed, as the libraries take seconds to import."""
        module, folder = importlib.import_module(f"hpcdl.tracking.to_{self._name}"), self._run.view.folder
        plan = self._run.view.plan
        if (workflow := folder.workflow_file(plan)).is_file():
            os.chdir(workflow.parent)  # for a relative URI
        self._await_answer()
        setup = TrackerSetup(self._spec, plan.name, folder.path, folder.tracker_files(self._name), self._await_answer)
        return getattr(module, _CLASSES[self._name])(setup)

    def _await_answer(self) -> None:
        signal.alarm(math.ceil(min(self._spec.timeout, 2**31 - 1)))


def _describe(error: Exception, secrets: Secrets) -> str:
    """An error as one short line without credentials. They are hidden first, as a cut one would not be found."""
    known = [*secrets.values.values(), *secrets.former, *(os.environ.get(name, "") for name in _CREDENTIALS)]
    return " ".join(Secrets(former=known).hide(str(error)).split())[:500] or type(error).__name__


def main(folder: RunDir, name: str, follows: bool) -> SendingOutcome:
    if not find_spec(name):
        return SendingOutcome(problem=f"it is not installed; add it with: pip install 'hpcdl[{name}]'")
    sender = None
    try:
        with lease(folder.tracker_lease(name), _OWN_WORK_TIME / 2):
            sender = Sender(folder, name, follows=follows)
            sender.send()
    except Exception as error:
        if sender is None:
            return SendingOutcome(problem=_describe(error, Secrets()))
        sender.outcome.problem = _describe(error, sender.secrets)
    return sender.outcome


if __name__ == "__main__":
    gc.set_threshold(200_000)  # importing a tracker makes many objects and no garbage
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_OWN_WORK_TIME)
    outcome = main(RunDir(sys.argv[1]), sys.argv[2], sys.argv[3] == "follow")
    sys.stdout.write(f"\n{outcome.model_dump_json()}\n")
    sys.stdout.flush()
    gc.freeze()
