"""Loaded by any Python that runs as a rank, of whatever version.

A rank that raises, or exits with an error, would wait for ever in MPI_Finalize while the others wait for it. This makes
it leave at once instead, so that the launch ends. It also prints its stacks when its node's agent asks for them.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
from typing import Any, NoReturn

_exit_codes: list[int] = []
_real_exit = sys.exit


def _exit(status: Any = None, /) -> NoReturn:
    _exit_codes.append(status if isinstance(status, int) else int(status is not None))
    _real_exit(status)


def _leave_without_finalizing() -> None:
    code = 1 if hasattr(sys, "last_value") else _exit_codes[-1] if _exit_codes else 0
    if code and "mpi4py.MPI" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _load_the_next_sitecustomize() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    own = sys.modules.pop("sitecustomize")
    with contextlib.suppress(ImportError):
        __import__("sitecustomize")
    sys.modules.setdefault("sitecustomize", own)


sys.exit = _exit
atexit.register(_leave_without_finalizing)
with contextlib.suppress(KeyError, ValueError, RuntimeError):
    faulthandler.register(int(os.environ["HPCDL_STACK_SIGNAL"]), file=2)
_load_the_next_sitecustomize()
