"""Large arrays whose memory is used again once nothing refers to it.

Fresh memory costs a page fault and a clearing for every page, which takes longer than filling it from the page cache.
"""

import math
import weakref
from collections import deque

import numpy as np

_ALIGNMENT = 64
_SMALLEST, _LARGEST = 256 << 10, 64 << 20
_idle: deque[np.ndarray] = deque(maxlen=4)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array that starts on a cache line, so that TensorFlow takes it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if _SMALLEST <= size <= _LARGEST:
        block = _idle_or_new(size + _ALIGNMENT)
        # Through the memoryview, every view of the result keeps `memory` alive, and not just the block.
        memory = np.frombuffer(block.data, np.uint8)
        weakref.finalize(memory, _idle.append, block)
    else:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _idle_or_new(size: int) -> np.ndarray:
    for _ in range(len(_idle)):
        try:
            block = _idle.popleft()
        except IndexError:  # another thread was quicker
            break
        if size <= len(block) < 2 * size:
            return block
        _idle.append(block)
    return np.empty(size, np.uint8)
