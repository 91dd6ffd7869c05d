"""A rank that is started before it is needed, to take over from a launch that fails. The supervisor imports this."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

STANDBY = "--standby"
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def stand_by(load: Callable[[], object]) -> str | None:
    """Calls `load`, and waits for the node's agent to name the task file. None if this rank is not needed after all."""
    before = None
    with suppress(OSError):
        before = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text("1000")  # should memory run out, the kernel kills this and not the training
    load()
    line = sys.stdin.readline()
    if before:
        with suppress(OSError):
            _OOM_SCORE.write_text(before)
    if not line:
        return None
    command = json.loads(line)
    os.environ.update(command["env"])
    return str(command["argv"][-1])
