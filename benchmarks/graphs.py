"""Shuffled `concat` batches from shards against PyTorch Geometric's DataLoader on the same graphs in memory.

    python -m benchmarks graphs [--graphs N] [--repeats N]

The graphs are synthetic, and the shards lie in the page cache. Both loaders run in one process, and give tensors.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.loader import race
from benchmarks.results import at_least, at_most, report_ratio
from hpcdl import open_dataset
from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec

BATCH, FILES, FEATURES, EDGES_PER_NODE = 64, 10, 4, 4
FIELDS = {
    "x": {"source": "x", "ragged": True},
    "edge_index": {"source": "edge_index", "ragged": True, "indexes": "x"},
    "y": {"source": "y"},
}


def read(path):
    """The graphs of a file that holds only their numbers. It is the conversion's `reader`."""
    numbers = np.load(path)
    rng = np.random.default_rng(numbers[0])
    sizes = rng.integers(10, 201, len(numbers))
    x = rng.random((sizes.sum(), FEATURES), np.float32)
    limits = np.repeat(sizes, sizes * EDGES_PER_NODE)[:, np.newaxis]
    edges = (rng.random((len(limits), 2)) * limits).astype(np.int64)
    cuts = np.cumsum(sizes)[:-1]
    return {"x": np.split(x, cuts), "edge_index": np.split(edges, cuts * EDGES_PER_NODE), "y": numbers.astype("f4")}


def compare(folder, count, repeats):
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    torch.set_num_threads(1)
    graphs, raw_bytes = [], 0
    for number, part in enumerate(np.array_split(np.arange(count), FILES)):
        np.save(path := folder / f"{number}.npy", part)
        for x, edges, y in zip(*read(path).values(), strict=True):
            raw_bytes += x.nbytes + edges.nbytes + y.nbytes
            graphs.append(Data(torch.tensor(x), torch.from_numpy(edges.T.copy()), y=torch.tensor([y])))
    spec = ConvertSpec.model_validate({"files": "*.npy", "reader": f"{__file__}:read", "fields": FIELDS})
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        convert(spec, Conversion(base=folder, out=folder / "out", work=folder / "work", executor=pool, workers=2))
    stored_bytes = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    ds, theirs = open_dataset(folder / "out"), DataLoader(graphs, BATCH, shuffle=True)

    def ours(epoch):
        for batch in ds.batches(BATCH, seed=0, epoch=epoch, collate="concat"):
            yield {name: torch.from_numpy(array) for name, array in batch.items()}

    first = next(ours(0))
    [same] = DataLoader([graphs[int(number)] for number in first["y"]], BATCH)
    assert all(
        map(torch.equal, (first["x"], first["edge_index"], first["x_batch"]), (same.x, same.edge_index, same.batch))
    )
    rates = race({"hpcdl": ours, "PyTorch Geometric": lambda epoch: theirs}, count, repeats)
    what = f"{count:,} graphs of 10 to 200 nodes: shuffled `concat` batches over PyTorch Geometric's `DataLoader`"
    report_ratio(what, (rates["hpcdl"], rates["PyTorch Geometric"]), "graphs a second", at_least(3))
    report_ratio(
        "… the dataset's size over that of its arrays", (stored_bytes / 1e6, raw_bytes / 1e6), "MB", at_most(1.2)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary), options.graphs, options.repeats)
