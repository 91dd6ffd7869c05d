"""Run directories written by hand, for times, sizes and faults that no test could wait for."""

import json

from hpcdl.engine.run import Run
from hpcdl.report.write import write_report
from hpcdl.store.atomic import point_link, write_record
from hpcdl.store.events import Event, append_event
from hpcdl.store.records import Attempt, Plan, ProgressRecord, StepState
from hpcdl.store.run_dir import RunDir

BEGIN, HOUR = 1.7e9, 3600
KINDS = {"run": {"run": "true"}, "script": {"train": {"script": "train.py"}}}
KINDS["ensemble"] = {"train": {}, "foreach": []}


class WrittenRun:
    """Times are in hours from BEGIN."""

    def __init__(self, path, name="written"):
        self.dir, self.name, self.steps = RunDir(path), name, {}

    def step(self, name, kind="run", state="done", needs=(), jobs=(), files=None, version="new-1"):
        self.steps[name] = {**KINDS.get(kind, {kind: {}}), "after": list(needs)}
        folder = self.dir.step(name)
        folder.path.mkdir(parents=True)
        attempts = [self._attempt(folder, number, **{"version": version, **job}) for number, job in enumerate(jobs, 1)]
        message = attempts[-1].message if attempts else ""
        StepState(plan="p", state=state, attempts=attempts, message=message).write(folder.state, durable=False)
        out = folder.version(version).attempt_out(max(len(attempts), 1))
        if files:
            out.mkdir(parents=True)
        for file, content in (files or {}).items():
            (out / file).parent.mkdir(exist_ok=True)
            if isinstance(content, dict):
                write_record(out / file, content, durable=False)
            else:
                (out / file).write_text("".join(json.dumps(line) + "\n" for line in content))
        if state == "done":
            point_link(folder.out, out)
        return out

    def _attempt(self, folder, number, times, nodes=1, outcome="ok", events=(), progress=None, **keys):
        submitted, started, ended = (None if hours is None else BEGIN + hours * HOUR for hours in times)
        names = [f"n{node}" for node in range(nodes)]
        keys |= {"submitted": submitted, "started": started, "ended": ended, "outcome": outcome, "nodes": names}
        attempt = Attempt(number=number, token=f"t{number}", **keys)
        files = folder.attempt(attempt)
        if events or progress:
            files.path.mkdir(parents=True)
        for hours, event, *details in events:
            append_event(files.events, Event(time=BEGIN + hours * HOUR, event=event, **dict(*details)))
        if progress:
            ProgressRecord(**{key: BEGIN + hours * HOUR for key, hours in progress.items()}).write(files.progress)
        return attempt

    def draw(self):
        needs = {name: step["after"] for name, step in self.steps.items()}
        text = json.dumps({"steps": self.steps})
        fixed = {"id": "p", "file": "/w.yaml", "file_from_run": "", "overrides": {}, "environ": {}, "site_source": ""}
        site = {"name": "campus", "scheduler": "slurm"}
        Plan(name=self.name, text=text, site=site, needs=needs, targets=list(needs), **fixed).write(self.dir.plan)
        write_report(Run(self.dir), self.dir.report)
        return self.dir.report


def epochs(count, **keys):
    parts = {"data_seconds": 1, "compute_seconds": 6, "communication_seconds": 1.5, "waiting_seconds": 0.5}
    speeds = {"seconds": 10, "samples_per_second": 5000, "flop_per_second": 2.5e15, **parts}
    return [{"epoch": n, "loss": 1 / n, "val_loss": 0.1 + 1 / n, **speeds, **keys} for n in range(1, count + 1)]


def trial(number, value, state="complete", message="", **params):
    return {"trial": number, "state": state, "params": params, "value": value, "epochs": 3, "message": message}
