"""What every `hpcdl` process does around its command: sets up logging, and turns errors into exit codes."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable

from hpcdl.errors import HpcdlError

STEP_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def run_command(command: Callable[[], object]) -> None:
    # Importing makes many objects and no garbage. Looking through them, now and at exit, is a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("hpcdl: %(message)s"))
    logging.getLogger("hpcdl").addHandler(handler)
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace", line_buffering=True)
    try:
        command()
    except HpcdlError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(BAD_INPUT)
