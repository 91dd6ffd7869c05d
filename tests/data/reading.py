"""A variable as its reader gives it, before any conversion."""

from contextlib import closing

import numpy as np

from hpcdl.data.readers import open_file
from hpcdl.data.readers.base import Options, Ragged


def whole(path, name):
    with closing(open_file(path, Options())) as reader:
        variable = reader.variable(name)
        return variable.read(tuple(slice(0, size) for size in variable.shape))


def rows(path, name):
    """As nested lists, with None for a masked value."""
    if not isinstance(block := whole(path, name), Ragged):
        return block.tolist()
    return [
        block.values[end - count : end].tolist()
        for count, end in zip(block.counts, np.cumsum(block.counts), strict=True)
    ]
