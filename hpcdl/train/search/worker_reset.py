"""Resets what one trial leaves in a process, so that the next starts as it would in a new one."""

import os
import sys
from collections.abc import Callable

import psutil

from hpcdl.train import allocator
from hpcdl.train.framework import load_framework
from hpcdl.usercode import forget_modules

_MOST_TRIALS = 100
"""The trials after which a worker is replaced. MPI has only so many communicators, and each trial may take a few."""
_LEAST_GROWTH = 256 << 20


class WorkerReset:
    """The state of a worker's process before its first trial."""

    def __init__(self) -> None:
        self._environ, self._folder, self._path = dict(os.environ), os.getcwd(), list(sys.path)
        self._restorers: dict[str, Callable[[], None]] = {}
        self._memory: list[int] = []

    def preload(self, framework: str, device: str) -> None:
        """Imports a framework before its first trial, and notes its settings."""
        if framework not in self._restorers:
            self._restorers[framework] = load_framework(framework).preload(device)
            self._environ, self._path = dict(os.environ), list(sys.path)

    def reset(self) -> None:
        os.chdir(self._folder)
        for name in os.environ.keys() - self._environ.keys():
            del os.environ[name]
        os.environ.update(self._environ)
        sys.path[:] = self._path
        # What the user's files do as they are imported, such as setting a dtype policy, must happen again.
        forget_modules()
        for restore in self._restorers.values():
            restore()
        allocator.return_free_memory()
        self._memory.append(psutil.Process().memory_info().rss)

    @property
    def needs_replacing(self) -> bool:
        """Whether the worker has run too many trials, or has grown too much.

        TensorFlow keeps a little of every model that it has traced, and the user's libraries may keep more.
        """
        first, last = self._memory[0], self._memory[-1]
        return len(self._memory) >= _MOST_TRIALS or last - first > max(_LEAST_GROWTH, first / 4)
