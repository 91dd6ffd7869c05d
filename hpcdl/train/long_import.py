"""Keeps the garbage collector away from a framework's own objects."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_import() -> Iterator[None]:
    """An import makes many objects and no garbage, and each full collection would go through them, also at exit.

    What exists after the block is never collected, so a user's own program, as with `load_model`, is left alone.
    """
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    if not (gc.isenabled() and main.startswith("hpcdl.")):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
