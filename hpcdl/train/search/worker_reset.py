"""Resets what one trial leaves in a process, so that the next starts as it would in a new one."""

import ctypes
import os
import sys
from contextlib import suppress

import psutil

from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.usercode import forget_modules

_MOST_TRIALS = 100
"""MPI has only so many communicators, and each trial may take a few."""
_LEAST_GROWTH = 256 << 20


class WorkerReset:
    def __init__(self) -> None:
        self._environ, self._folder, self._path = dict(os.environ), os.getcwd(), list(sys.path)
        self._settings = [
            (put, get())
            for get, put in (
                (keras.config.floatx, keras.config.set_floatx),
                (keras.config.epsilon, keras.config.set_epsilon),
                (keras.config.image_data_format, keras.config.set_image_data_format),
                (tf.config.functions_run_eagerly, tf.config.run_functions_eagerly),
                (
                    tf.config.experimental.tensor_float_32_execution_enabled,
                    tf.config.experimental.enable_tensor_float_32_execution,
                ),
            )
        ]
        self._memory: list[int] = []

    def reset(self) -> None:
        os.chdir(self._folder)
        for name in os.environ.keys() - self._environ.keys():
            del os.environ[name]
        os.environ.update(self._environ)
        sys.path[:] = self._path
        # What the user's files do as they are imported, such as setting a dtype policy, must happen again.
        forget_modules()
        for put, value in self._settings:
            put(value)
        keras.backend.clear_session()
        with suppress(AttributeError):  # only glibc has it, and ranks have told it to keep freed memory
            ctypes.CDLL(None).malloc_trim(0)
        self._memory.append(psutil.Process().memory_info().rss)

    @property
    def needs_replacing(self) -> bool:
        """TensorFlow keeps a little of every model that it has traced, and the user's libraries may keep more."""
        first, last = self._memory[0], self._memory[-1]
        return len(self._memory) >= _MOST_TRIALS or last - first > max(_LEAST_GROWTH, first / 4)
