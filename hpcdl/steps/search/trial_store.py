"""What a search has done: the ended trials in trials.jsonl, and a record for each that has begun.

out/trials.jsonl, out/trials/NNNN/    a trial has ended when its line is whole; its folder is there before that
work/NNNN/begun.json, checkpoints/    until then, another job goes on with it from here
"""

import json
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal

from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.spec.space import Point
from hpcdl.steps.job import Folders
from hpcdl.store.atomic import FORMAT, link_or_copy, read_record, replacing, sync, write_record
from hpcdl.store.inventory import Inventory, list_files
from hpcdl.store.run_dir import VersionDir

TRIALS_FILE = "trials.jsonl"
State = Literal["running", "complete", "pruned", "nan", "oom", "crashed"]


@dataclass
class Trial:
    trial: int
    params: Point
    state: State = "running"
    value: float | None = None
    epochs: int = 0
    curve: list[float | None] = field(default_factory=list)
    """The metric after each epoch. While the trial runs, it goes up to the last rung that was passed."""
    seconds: float = 0.0
    started: float = field(default_factory=lambda: round(time.time(), 3))
    ended: float | None = None
    slot: int | None = None
    nodes: list[str] = field(default_factory=list)
    message: str = ""

    @property
    def name(self) -> str:
        return f"{self.trial:04}"

    @property
    def has_crashed(self) -> bool:
        return self.state in ("crashed", "oom")


class TrialStore:
    def __init__(self, folders: Folders, count: int, left_out: Sequence[str]) -> None:
        """Takes over the trials of the same search with other values of `trials`. One that lacks files runs again."""
        self._version, self._siblings = version, siblings = folders.version, folders.siblings
        self.out, self._left_out = version.lasting_out, shutil.ignore_patterns(*left_out)
        self._file = self.out / TRIALS_FILE
        (self.out / "trials").mkdir(parents=True, exist_ok=True)
        ended, whole_bytes = _read(self._file)
        with self._file.open("ab") as file:
            file.truncate(whole_bytes)
        damaged = _damaged_trials(version)
        self.ended = {trial.trial: trial for trial in ended if trial.name not in damaged}
        if damaged:
            with replacing(self._file) as temporary:
                temporary.write_text("".join(map(_line, self.ended.values())))
        self._inventory, anew = Inventory(self.out), {"", *damaged}
        self._inventory.forget(lambda file: _trial_of(file) in anew)
        for sibling in siblings:
            damaged = _damaged_trials(sibling)
            for trial in _read(sibling.lasting_out / TRIALS_FILE)[0]:
                if trial.trial < count and trial.trial not in self.ended and trial.name not in damaged:
                    self._append(trial, sibling.lasting_out / "trials" / trial.name)
        self.begun: dict[int, Trial] = {}
        for folder in (*siblings, version):
            for path in sorted(folder.work.glob("*/begun.json")):
                number = int(path.parent.name)
                if number < count and number not in self.ended and (record := read_record(path)):
                    self.begun[number] = Trial(**record)

    def all(self) -> list[Trial]:
        return [*self.ended.values(), *self.begun.values()]

    def work(self, trial: Trial) -> tuple[Path, tuple[Path, ...]]:
        """The folder for a trial's checkpoints, and the other versions' folders that may hold some."""
        return self._version.work / trial.name, tuple(sibling.work / trial.name for sibling in self._siblings)

    def remember(self, trial: Trial) -> None:
        """Records a trial that has begun, so that a later job goes on with the same values."""
        self.begun[trial.trial] = trial
        folder = self.work(trial)[0]
        folder.mkdir(parents=True, exist_ok=True)
        write_record(folder / "begun.json", asdict(trial))

    def close(self, trial: Trial, outputs: Path | None) -> None:
        """Records a trial that has ended, and keeps its files."""
        trial.ended = round(time.time(), 3)
        self._append(trial, outputs)
        del self.begun[trial.trial]
        fault_point("search.recorded", ended=len(self.ended))

    def forget_crashed(self, attempt: int) -> Path:
        """Moves trials.jsonl away, so that the trials run again once the user has mended what crashed them all."""
        return self._file.rename(self._version.work / f"crashed-{attempt}.jsonl")

    def _append(self, trial: Trial, outputs: Path | None) -> None:
        folder = self.out / "trials" / trial.name
        if folder.exists():
            shutil.rmtree(folder)  # of a job that ended before it had written the line
        folder.mkdir()
        if outputs and outputs.is_dir():
            shutil.copytree(
                outputs, folder, symlinks=True, ignore=self._left_out, copy_function=link_or_copy, dirs_exist_ok=True
            )
        for each in (*(path for path in folder.rglob("*") if path.is_dir() and not path.is_symlink()), folder):
            sync(each)
        self._inventory.add(dict(list_files(self.out, self.out, [f"trials/{trial.name}"])))
        fault_point("search.recording", ended=len(self.ended))
        with self._file.open("a") as lines:
            lines.write(_line(trial))
            lines.flush()
            os.fsync(lines.fileno())
        self.ended[trial.trial] = trial


def _line(trial: Trial) -> str:
    return json.dumps({"format": FORMAT, **asdict(trial)}) + "\n"


def _trial_of(file: str) -> str:
    """The name of the trial that a file belongs to, or "" for a file of the whole search."""
    return file.split("/")[1] if file.startswith("trials/") else ""


def _damaged_trials(version: VersionDir) -> set[str]:
    return set(map(_trial_of, Inventory(version.lasting_out).damaged())) - {""}


def _read(file: Path) -> tuple[list[Trial], int]:
    """The trials in trials.jsonl, and the bytes of their lines. A last line without a line break was cut by a kill."""
    whole = b"".join(file.read_bytes().rpartition(b"\n")[:2]) if file.exists() else b""
    trials, known = [], [key.name for key in fields(Trial)]
    for number, line in enumerate(whole.splitlines(), 1):
        try:
            record = json.loads(line)
            if record["format"] > FORMAT:
                raise HpcdlError(f"{file} has format {record['format']}, which needs a newer hpcdl")
            trials.append(Trial(**{key: record[key] for key in known if key in record}))
        except (ValueError, KeyError, TypeError) as error:
            raise HpcdlError(f"{file}:{number} is damaged ({error}); remove the line to run its trial again") from None
    return trials, len(whole)
