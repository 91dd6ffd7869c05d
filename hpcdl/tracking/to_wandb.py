"""Weights & Biases as a tracker. W&B's own step is the number of a row, so it tells how many have been sent."""

import shutil
import tempfile
import time
from pathlib import Path

import wandb

from hpcdl.faults import fault_point
from hpcdl.store.atomic import read_record, write_record
from hpcdl.tracking.tracker import TrackedRun, TrackedState, TrackerSetup

_CONTENT = "hpcdl.json"
"""The file in an offline run's folder that says up to which row and state the folder goes."""


class WandbTracker:
    def __init__(self, setup: TrackerSetup) -> None:
        self._setup = setup
        self._is_offline = wandb.setup().settings.mode in ("offline", "dryrun")

    def send(self, run: TrackedRun) -> int:
        folder = self._setup.folder
        if not self._is_offline:
            return self._log(run, folder.parent, None)[0]
        earlier = [
            record for path in folder.glob(f"offline-run-*-{run.key}/{_CONTENT}") if (record := read_record(path))
        ]
        sent = max((record["rows"] for record in earlier), default=0)
        if sent >= len(run.rows) and any(record["state"] == run.state for record in earlier):
            return 0
        # `wandb sync` must never find a folder that a kill has left half written.
        for leftover in folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
        points, made = self._log(run, partial, sent)
        write_record(made / _CONTENT, {"rows": max(sent, len(run.rows)), "state": run.state})
        while (place := folder / f"offline-run-{time.strftime('%Y%m%d_%H%M%S')}-{run.key}").exists():
            time.sleep(0.2)
        made.rename(place)
        shutil.rmtree(partial, ignore_errors=True)
        return points

    def end(self, key: str, state: TrackedState) -> None:
        """Does nothing, as every sending finishes its run."""

    def _log(self, run: TrackedRun, root: Path, sent: int | None) -> tuple[int, Path]:
        """Logs the rows after the first `sent`, or with None after those that the server has.

        Returns the number of new points, and the run's folder.
        """
        # What W&B gathers by itself would describe the login node and this process, not the training.
        settings = wandb.Settings(
            console="off",
            silent=True,
            symlink=False,
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        there = wandb.init(
            project=self._setup.spec.wandb,
            id=run.key,
            name=run.name,
            group=f"{self._setup.workflow}/{run.step}",
            config=run.params,
            allow_val_change=True,
            dir=root,
            resume="allow" if sent is None else None,
            reinit="create_new",
            settings=settings,
        )
        first, made = there.step if sent is None else sent, Path(there.dir).parent
        for name, axis in {_name(name): row.axis for row in run.rows for name in row.values}.items():
            there.define_metric(name, step_metric=axis, step_sync=False)
        for number, row in enumerate(run.rows[first:], first):
            self._setup.progressed()
            values = {_name(name): value for name, value in row.values.items()}
            there.log(values | {row.axis: row.step}, step=number, commit=True)
        fault_point("track.sent", tracker="wandb")
        there.summary.update({"state": run.state} | {f"results/{name}": value for name, value in run.results.items()})
        self._setup.progressed()
        there.finish(exit_code=int(run.state == "failed"))
        return sum(len(row.values) for row in run.rows[first:]) + len(run.results), made


def _name(name: str) -> str:
    """A metric's name for W&B, which reserves names that start with _, and takes * as a pattern."""
    return ("metrics/" * name.startswith("_") + name).replace("*", "x")
