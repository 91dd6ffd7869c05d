"""Sets whether TensorFlow uses oneDNN's kernels. It reads that setting once, so it must be made before the import."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hpcdl.store.atomic import read_record, write_record
from hpcdl.train.task import NeedsNewProcesses, Task

if TYPE_CHECKING:
    from hpcdl.train.learner import Setup

SETTING = "TF_ENABLE_ONEDNN_OPTS"
SET_BY_USER = bool(os.environ.get(SETTING))
_ASKED_FOR = "HPCDL_ONEDNN"
"""The variable that passes the setting to new processes, which may load TensorFlow before they know their task."""
_RECORD = "choices.json"
"""The file in a task's `work` that keeps the choice for the launches before the first checkpoint."""


def before_import(onednn: bool | None) -> None:
    """Turns oneDNN on or off, unless it is too late. None leaves it to TensorFlow, which goes by the CPU's features."""
    if onednn is not None and not SET_BY_USER and "tensorflow" not in sys.modules:
        os.environ[SETTING] = _text(onednn)


def asked_for() -> bool | None:
    return {"1": True, "0": False}.get(os.environ.get(_ASKED_FOR, ""))


def expected(task: Task) -> bool | None:
    """The setting that the next launch of a running task will want."""
    from hpcdl.train.members import first_model
    from hpcdl.train.outputs import read_card

    known = read_record(task.work / _RECORD) if task.kind == "train" else read_card(first_model(task.spec["model"]))
    return known.get("onednn") if known else asked_for()


def apply_choice(setup: "Setup") -> "Setup":
    """Gives this process the kernels that the training has chosen. The result has the recorded choices, if any."""
    task, group = setup.task, setup.group
    if not setup.choices:
        setup = replace(setup, choices=group.broadcast(read_record(task.work / _RECORD) if group.leads else None))
    is_open = not setup.choices and setup.spec.xla == "auto"
    wanted = asked_for() if is_open else (setup.choices or {}).get("onednn")
    before_import(wanted)
    if "tensorflow" in sys.modules and not SET_BY_USER and task.can_relaunch and wanted != asked_for():
        from hpcdl.frameworks.keras.internals.runtime import uses_onednn

        if any(group.all_gather(wanted != uses_onednn())):
            raise relaunch(wanted)
    return setup


def record(task: Task, choices: dict[str, Any]) -> None:
    task.work.mkdir(parents=True, exist_ok=True)
    write_record(task.work / _RECORD, choices)


def relaunch(onednn: bool | None) -> NeedsNewProcesses:
    return NeedsNewProcesses({_ASKED_FOR: _text(onednn)})


def _text(onednn: bool | None) -> str:
    return "" if onednn is None else str(int(onednn))
