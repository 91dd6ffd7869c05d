"""`python -m hpcdl.frameworks.keras.script SCRIPT [ARGS]`: one rank of a script."""

import logging
import os
import runpy
import sys

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.script.task import ScriptTask
from hpcdl.train import failure
from hpcdl.train.control import StopRequest


def main() -> int:
    if len(sys.argv) < 2:
        raise HpcdlError("usage: python -m hpcdl.frameworks.keras.script SCRIPT [ARGS]")
    task = ScriptTask.given()
    stop = StopRequest(task.stop) if task else None
    from hpcdl.frameworks.keras.script.session import (
        Session,  # starts MPI, which takes long enough for a signal to come first
    )

    session = Session(task, stop)
    logging.getLogger("hpcdl").setLevel(logging.INFO)
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, int) and exit.code:
            session.ranks.fail("", exit.code)
        if exit.code:
            session.ranks.fail(str(exit.code), 1)
    except BaseException as error:
        session.ranks.fail(failure.explain(error), failure.exit_code(error))
    session.finish()
    return 0


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
