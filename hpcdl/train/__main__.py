"""`python -m hpcdl.train TASK.json`: one rank of a train or predict step."""

import sys
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.train import failure
from hpcdl.train.control import StopRequest
from hpcdl.train.task import Task


def main() -> int:
    if len(sys.argv) != 2:
        raise HpcdlError("usage: python -m hpcdl.train TASK.json")
    task = Task.read(Path(sys.argv[1]))
    stop = StopRequest(task.stop)
    from hpcdl.train.launch import perform  # takes long enough for a signal to come first

    return perform(task, stop)


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
