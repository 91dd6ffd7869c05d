"""Keeps the garbage collector away from a framework's own objects."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_import() -> Iterator[None]:
    """A block for a framework's import, whose objects the garbage collector will never look at.

    An import makes many objects and no garbage, and each full collection would go through them, also at exit. Nothing
    that exists after the block is ever collected, so it does nothing in a user's own program, as with `load_model`.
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
