"""A variable as its reader gives it, and a file as `inspect` would have it converted."""

from contextlib import closing

from hpcdl.data.dataset import open_dataset
from hpcdl.data.overview import overview
from hpcdl.data.readers import open_file
from hpcdl.data.readers.base import Options, Ragged
from tests.data.climate_files import with_proposals


def whole(path, name):
    with closing(open_file(path, Options())) as reader:
        variable = reader.variable(name)
        return variable.read(tuple(slice(0, size) for size in variable.shape))


def rows(path, name):
    """As nested lists, with None for a masked value."""
    block = whole(path, name)
    return [sample.tolist() for sample in block] if isinstance(block, Ragged) else block.tolist()


def as_proposed(lab, path):
    return open_dataset(lab.convert(path, **with_proposals("\n" + overview(path, None).fields)))
