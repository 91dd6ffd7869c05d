"""A variable as its reader gives it, before any conversion."""

from contextlib import closing

from hpcdl.data.readers import open_file
from hpcdl.data.readers.base import Options, Ragged


def whole(path, name):
    with closing(open_file(path, Options())) as reader:
        variable = reader.variable(name)
        return variable.read(tuple(slice(0, size) for size in variable.shape))


def rows(path, name):
    """As nested lists, with None for a masked value."""
    block = whole(path, name)
    return [sample.tolist() for sample in block] if isinstance(block, Ragged) else block.tolist()
