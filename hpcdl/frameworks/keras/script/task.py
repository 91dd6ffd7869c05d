"""What the ranks of a script need to know of their workflow step. The supervisor imports this, so it stays light."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from hpcdl.control.key import Key
from hpcdl.store.atomic import read_record, write_record

RUNNER = (sys.executable, "-P", "-m", "hpcdl.frameworks.keras.script")
"""The command that replaces `python` in front of a script."""
TASK_VARIABLE = "HPCDL_SCRIPT_TASK"
EXIT_REFUSED = 2
SUMMARY_FILE = "summary.json"
"""The file in `work` with the step's message and warnings."""
OWN_CODE = "running the script"
"""The progress text while the script is outside `fit`."""
DEFAULTS = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"}
"""The ranks' environment. Without it, Python holds back output to a pipe, and orders a set differently on each rank."""


@dataclass(frozen=True)
class ScriptTask:
    """The folders and the keys of a script's step."""

    out: Path
    work: Path
    """The folder for checkpoints. Like `out`, it outlives the launch."""
    progress: Key
    stop: Key
    failure_interval: float = 86400.0
    """The seconds that the job can expect between two failures."""

    def write(self, path: Path) -> None:
        write_record(path, vars(self) | {"out": str(self.out), "work": str(self.work)})

    @classmethod
    def given(cls) -> "ScriptTask | None":
        """The task that the environment names, or None under `hpcdl launch`."""
        if TASK_VARIABLE not in os.environ:
            return None
        record = read_record(Path(os.environ.pop(TASK_VARIABLE))) or {}
        keys = Key(*record["progress"]), Key(*record["stop"])
        return cls(Path(record["out"]), Path(record["work"]), *keys, record["failure_interval"])
