"""Writes a script's checkpoints, metrics, results and progress, when it runs as a step of a workflow."""

import json
import os
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from mpi4py import MPI

from hpcdl.frameworks.keras.script.files import Files
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.task import OWN_CODE, SUMMARY_FILE, ScriptTask
from hpcdl.store.atomic import read_record, replacing, write_record
from hpcdl.train import checkpoint, plain
from hpcdl.train.checkpoint import Checkpoint
from hpcdl.train.checkpoint_policy import CheckpointPolicy
from hpcdl.train.control import Progress, StopRequest
from hpcdl.train.task import EXIT_STOPPED

_CHEAP = 0.5
"""A checkpoint that takes no more seconds than this is written after every epoch."""
_UNSHOWN = ("fit", "epoch", "seconds", "samples_per_second")


class _Progress(Progress):
    def count_to(self, total: int) -> None:
        self._record["total"] = total


class Journal:
    """The files and the progress reports of a script. Only the leader writes them."""

    def __init__(self, task: ScriptTask, stop: StopRequest, ranks: Ranks, files: Files) -> None:
        self._task, self._stop, self._ranks, self._files = task, stop, ranks, files
        stop.listen()
        self._progress = _Progress(task.progress if ranks.leads else None, 0)
        self._text, self._done, self._batches = OWN_CODE, 0, 0
        self._lines: list[dict[str, Any]] = []
        self._lines_saved = self._lines_written = 0
        self._whole: list[Path] = []
        self._found: list[dict[str, Any]] = []
        self._policy, self._last_cost = CheckpointPolicy("auto", task.failure_interval), 0.0
        self.seed = self._lasting_seed() if ranks.leads else 0
        self.leave_fit()

    def latest(self, fit: int) -> tuple[str, Checkpoint | None]:
        found = checkpoint.latest([self._folder(fit)], sys.maxsize) if self._ranks.leads else None
        self._whole, self._found = ([found[0]], found[1].state["lines"]) if found else ([], [])
        return self._ranks.group.broadcast(str(found[0]) if found else ""), found[1] if found else None

    def resumed(self) -> None:
        self._lines += self._found
        self._lines_saved = len(self._lines)

    def show_epoch(self, fit: int, epoch: int, epochs: int) -> None:
        self._text, self._done, self._batches = f"fit {fit}, epoch {epoch + 1}/{epochs}", epoch, 0
        self._progress.count_to(epochs)
        self._progress.show(self._text, self._done)

    def show_batch(self) -> None:
        if self._text != OWN_CODE:
            self._batches += 1
            self._progress.show(f"{self._text}, batch {self._batches}", self._done)

    def expect_compiling(self) -> None:
        if self._text != OWN_CODE:
            self._progress.expect("compiling")

    def leave_fit(self) -> None:
        self._text = OWN_CODE
        self._progress.show(self._text, self._done, now=True)

    def note_epoch(self, line: dict[str, Any]) -> None:
        numbers = plain.finite(line)
        if "loss" in numbers and numbers["loss"] is None:
            self._ranks.warn(f"the loss of fit {line['fit']} is not finite")
        self._lines.append(numbers)
        self._write_metrics()

    def checkpoint_is_due(self) -> bool:
        return self._last_cost <= _CHEAP or self._policy.time_is_up() or self._stop.asked(leader=self._ranks.leads)

    def save(self, fit: int, saved: Checkpoint | None) -> None:
        if saved is None:
            return
        started = time.monotonic()
        self._progress.expect("saving")
        saved = replace(saved, state=saved.state | {"lines": [line for line in self._lines if line["fit"] == fit]})
        with self._files.unshared():
            self._whole = [*self._whole[-1:], checkpoint.write(self._folder(fit), saved)]
            checkpoint.rotate(self._folder(fit), self._whole)
        self._lines_saved = len(self._lines)
        self._progress.count_checkpoint()
        self._last_cost = cost = time.monotonic() - started
        self._policy.note_start()
        self._policy.note_cost(cost, cost)

    def should_stop_now(self) -> bool:
        """Whether to stop within this epoch. If finished epochs are not saved yet, it is worth finishing this one."""
        return self._ranks.leads and self._lines_saved == len(self._lines) and self._stop.asked(leader=True)

    def stop(self) -> NoReturn:
        """Ends the process at once.

        An exception might be caught by the script, which would then save a half-trained model.
        """
        sys.stdout.flush()
        self._ranks.group.barrier()
        MPI.Finalize()
        os._exit(EXIT_STOPPED)

    def finish(self, model: Any) -> None:
        """Adds model.keras and results.json to the output, unless the script has left its own."""
        if not self._ranks.leads:
            return
        out, last = self._task.out, self._lines[-1] if self._lines else {}
        self._write_metrics()
        with self._files.unshared():
            if model is not None and not (out / "model.keras").exists():
                self._progress.expect("saving")
                self._save_model(model, out / "model.keras")
            if not (out / "results.json").exists():
                write_record(out / "results.json", last)
            shown = [f"{name} {value:.4g}" for name, value in last.items() if _is_shown(name, value)]
            summary = " ".join([f"fit {last['fit']}, epoch {last['epoch']}", *shown]) if last else ""
            write_record(self._task.work / SUMMARY_FILE, {"text": summary, "warnings": self._ranks.warnings})

    def _save_model(self, model: Any, path: Path) -> None:
        partial = path.with_name(f".{path.name}")
        try:
            model.save(partial)
            partial.rename(path)
        except (NotImplementedError, TypeError, ValueError) as error:
            partial.unlink(missing_ok=True)
            cause = " ".join(str(error).strip().partition("\n\n")[0].split())  # an example may follow
            self._ranks.warn(f"Keras cannot save the last model as {path.name}: {cause}")

    def _write_metrics(self) -> None:
        if self._ranks.leads:
            path = self._task.out / "metrics.jsonl"
            text = "".join(json.dumps(line) + "\n" for line in self._lines[self._lines_written :])
            with self._files.unshared():
                if self._lines_written:
                    with path.open("a") as file:
                        file.write(text)
                else:
                    with replacing(path) as temporary:
                        temporary.write_text(text)
            self._lines_written = len(self._lines)

    def _folder(self, fit: int) -> Path:
        return self._task.work / checkpoint.FOLDER / f"fit-{fit}"

    def _lasting_seed(self) -> int:
        """A seed that all launches share, so that a script without one splits its data alike after a restart."""
        path = self._task.work / "seed.json"
        if (record := read_record(path)) is None:
            write_record(path, record := {"seed": random.randrange(2**31)})
        return int(record["seed"])


def _is_shown(name: str, value: Any) -> bool:
    return name not in _UNSHOWN and isinstance(value, float)
