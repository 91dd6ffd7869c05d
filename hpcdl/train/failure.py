"""Turns a rank's exception into its error message and its exit code."""

import errno
import faulthandler
import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from hpcdl.errors import HpcdlError
from hpcdl.train.task import EXIT_DISK_FULL, EXIT_LOST_PEER, EXIT_NOT_FINITE

_LIBRARIES = (str(Path(__file__).parents[1]) + "/", *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib")), "<")
_FULL = (errno.ENOSPC, errno.EDQUOT)


class NotFinite(HpcdlError):
    """A loss has turned NaN or infinite. All ranks of the group raise it."""


class WeightsNotFinite(NotFinite):
    """A weight has turned NaN or infinite. Only the rank that writes checkpoints finds that out."""


def guarded(main: Callable[[], int]) -> int:
    """Runs a rank's or a server's `main`, with its log set up."""
    log = logging.getLogger("hpcdl")
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    faulthandler.enable()
    try:
        return main()
    except BaseException as error:
        leave(error)


def leave(error: BaseException) -> NoReturn:
    """Logs the error and ends this process at once."""
    try:
        sys.stdout.flush()
        logging.getLogger("hpcdl").error("%s", explain(error))
    finally:
        # An orderly exit would wait in MPI for ranks that are waiting for this one.
        os._exit(exit_code(error))


def exit_code(error: BaseException) -> int:
    cause: BaseException | None = error
    while cause:
        # HDF5 reports some failed writes only in words.
        if getattr(cause, "errno", None) in _FULL or any(f"errno = {number}," in str(cause) for number in _FULL):
            return EXIT_DISK_FULL
        cause = cause.__cause__ or cause.__context__
    # Gloo's errors have no type of their own.
    if type(error).__module__ in ("mpi4py.MPI", "torch.distributed") or "gloo/transport" in str(error):
        return EXIT_LOST_PEER
    return EXIT_NOT_FINITE if isinstance(error, NotFinite) else 1


def explain(error: BaseException) -> str:
    """The message for an error. A traceback shows only the user's frames, if it has any."""
    if exit_code(error) == EXIT_DISK_FULL:
        return f"error: the disk or the quota is full: {error}"
    if isinstance(error, HpcdlError):
        return f"error: {error}"
    if exit_code(error) == EXIT_LOST_PEER:
        return f"error: a collective failed, as it does when another rank is lost: {str(error).strip().splitlines()[0]}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [*traceback.format_list(users_frames(frames) or frames), *traceback.format_exception_only(error)]
    text = "".join(["Traceback (most recent call last):\n", *lines]).rstrip()
    return text.replace("\x1b[1m", "").replace("\x1b[0m", "")


def users_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """The frames that are in the user's own code, and not in hpcdl or an installed library."""
    return [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
