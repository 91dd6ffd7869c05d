"""`python -m hpcdl.train TASK.json [--standby]`: one rank of a train, predict or scale step."""

import sys
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.train import failure
from hpcdl.train.control import StopRequest
from hpcdl.train.standby import STANDBY, stand_by
from hpcdl.train.task import Task


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], [STANDBY]):
        raise HpcdlError(f"usage: python -m hpcdl.train TASK.json [{STANDBY}]")
    task = Task.read(Path(sys.argv[1]))
    stop = StopRequest(task.stop)
    from hpcdl.train.launch import perform, preload  # takes long enough for a signal to come first

    if STANDBY in sys.argv:
        if not (file := stand_by(lambda: preload(task))):
            return 0
        task = Task.read(Path(file))
    return perform(task, stop)


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
