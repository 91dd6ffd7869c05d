"""Keeps a framework's native code from writing to the log."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def muted() -> Iterator[list[str]]:
    """Holds back what is written to stderr in the block, unless it fails. Afterwards the list has those lines."""
    sys.stderr.flush()
    lines: list[str] = []
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield lines
            held.seek(0)
            lines += held.read().decode(errors="replace").splitlines()
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
