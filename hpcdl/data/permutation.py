"""Shuffles that need no memory, can be entered anywhere, and come out the same with every version of NumPy."""

import numpy as np
import xxhash

_SORTED_UP_TO = 1 << 16
_ROUNDS = 6


class Permutation:
    """A shuffle of range(size), fixed by `seed`. Index it with positions."""

    def __init__(self, size: int, *seed: object) -> None:
        self._size = size
        label = " ".join(map(str, seed)).encode()
        self._keys = [np.uint64(xxhash.xxh3_64_intdigest(label, seed=number)) for number in range(_ROUNDS)]
        self._table = None
        if size <= _SORTED_UP_TO:
            self._table = np.argsort(_mix(np.arange(size, dtype=np.uint64) + self._keys[0]))

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if self._table is not None:
            return self._table[positions]
        values = self._scramble(positions.astype(np.uint64))
        # The network permutes the next power of two; following its cycles back into range keeps it one-to-one.
        outside = np.flatnonzero(values >= self._size)
        while len(outside):
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        """Permutes the integers below the next power of two, with a Feistel network."""
        bits = (self._size - 1).bit_length()
        low_bits, high_bits = bits // 2, bits - bits // 2
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for first, second in zip(self._keys[::2], self._keys[1::2], strict=True):
            high ^= _mix(low + first) >> np.uint64(64 - high_bits)
            low ^= _mix(high + second) >> np.uint64(64 - low_bits)
        return high << np.uint64(low_bits) | low


def _mix(values: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
