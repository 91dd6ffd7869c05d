"""Makes glibc give memory back, which a rank's environment otherwise has it keep. Other C libraries are left alone."""

import ctypes
from contextlib import suppress

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4


def return_large_blocks() -> None:
    """Has glibc return each large block as it is freed. In the heap, they leave gaps that are never filled again."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_MMAP_MAX, 1 << 16)


def return_free_memory() -> None:
    """Has glibc return the heap's free memory now."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
