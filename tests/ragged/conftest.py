import numpy as np
import pytest

from tests.data.conftest import Lab

FIELDS = {
    "x": {"source": "x", "normalize": "standardize", "channel_axis": -1},
    "edges": {"source": "edges", "indexes": "x"},
    "force": {"source": "force"},
    "holes": {"source": "holes", "missing": "mask"},
    "kind": {"source": "kind"},
    "trust": {"source": "trust"},
}


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """13 synthetic graphs of 0 to 150 nodes to train on, so batches of 6 end with one sample; and 5 to validate."""
    lab, rng = Lab(tmp_path_factory.mktemp("graphs")), np.random.default_rng(0)
    for number, size in enumerate([2, 150, 0, 0, 40, 1, 3, 90, 5, 7, 120, 2, 9, 1, 60, 0, 4, 33]):
        x = rng.normal(size=(size, 3)).astype("f4")
        force = np.tanh(x[:, :2]) + size / 100
        holes = np.where(rng.random(force.shape) < 0.4, np.nan, force)
        nodes = {"x": x, "force": force, "holes": holes, "kind": x.argmax(1), "trust": rng.random(size)}
        edges = rng.integers(0, size or 1, (size // 2 * 3, 2))
        lab.hdf5(f"{number:02}.h5", **nodes, edges=edges, energy=-4000 + size / 1000, weight=rng.random())
    fields = {name: each | {"ragged": True} for name, each in FIELDS.items()}
    fields |= {"energy": {"source": "energy", "normalize": "standardize"}, "weight": {"source": "weight"}}
    fields = {name: each | {"per": "file"} for name, each in fields.items()}
    return str(lab.convert("*.h5", fields, split={"train": 13 / 18, "val": 5 / 18}, split_by="order"))
