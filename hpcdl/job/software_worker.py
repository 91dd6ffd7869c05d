"""Calls a pool's functions in the step's software. Each worker keeps one process there, and talks to it by pipes."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import cache
from typing import Any, TypeVar

from hpcdl.errors import HpcdlError

T = TypeVar("T")


class SoftwareExecutor(Executor):
    """Runs the functions of `inner` in the step's software. `enter` are the words that start a command there."""

    def __init__(self, inner: Executor, enter: Sequence[str]) -> None:
        self._inner, self._enter = inner, tuple(enter)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._inner.submit(_call, self._enter, pickle.dumps((fn, args, kwargs)))


@cache
def _process(enter: tuple[str, ...]) -> subprocess.Popen[bytes]:
    argv = [*enter, sys.executable, "-P", "-m", "hpcdl.job.software_worker"]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _call(enter: tuple[str, ...], task: bytes) -> Any:
    process = _process(enter)
    assert process.stdin and process.stdout
    try:
        pickle.dump(task, process.stdin)
        process.stdin.flush()
        error, answer = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        # The pool knows how to go on without a worker, so this one ends with its process.
        os._exit(abs(process.wait(60)) or 1)
    if not error:
        return pickle.loads(answer)
    try:
        exception = pickle.loads(answer)
    except Exception:  # its class may exist only in the software
        exception = HpcdlError(error)
    raise exception


def _serve() -> None:
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def listen() -> None:
        """Ends this process with its worker, even in the middle of a task."""
        try:
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, args, kwargs = pickle.loads(tasks.get())
            reply = "", pickle.dumps(function(*args, **kwargs))
        except Exception as error:
            try:
                pickled = pickle.dumps(error)
            except Exception:
                pickled = b""
            reply = "".join(traceback.format_exception_only(error)).strip(), pickled
        sys.stdout.flush()
        pickle.dump(reply, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
