"""The supervisor's heartbeat thread. It writes the progress record, and sets the stop signal when the job must end."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.job.stop_signal import StopSignal
from hpcdl.store.records import HEARTBEAT, ProgressRecord

_TICK = 0.1
_FASTEST = 0.5


@contextmanager
def heartbeat(
    stop_signal: StopSignal, cancelled: Path, record: Path, progress: Callable[[], ProgressRecord]
) -> Iterator[None]:
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: _note(number, stop_signal))
    finished = threading.Event()

    def beat() -> None:
        written, written_at, looked_at = None, 0.0, 0.0
        while True:
            is_last = finished.wait(_TICK)
            now = time.monotonic()
            if now - looked_at > 1:
                looked_at = now
                if os.path.exists(cancelled):  # Path.exists raises when a file server stumbles
                    stop_signal.ending.set()
            # A full disk must not stop the clock; the step itself will meet it.
            with suppress(OSError):
                current = progress()
                is_news = current != written and (is_last or now - written_at > _FASTEST)
                if is_news or now - written_at > HEARTBEAT:
                    written_at = now
                    with suppress(FileNotFoundError):
                        os.utime(record)
                    current.model_copy(update={"time": time.time()}).write(record, durable=False)
                    written = current
            if is_last:
                return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join(60)


def _note(number: int, stop_signal: StopSignal) -> None:
    stop_signal.warn()
    if number in (signal.SIGTERM, signal.SIGINT):
        stop_signal.ending.set()
