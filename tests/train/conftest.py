from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec
from tests.rollout.conftest import series  # noqa: F401


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """52 synthetic samples."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("source") / "samples.h5"
    x = rng.normal(size=(52, 5)).astype("float32")
    y = np.tanh(x @ rng.normal(size=(5, 2))).astype("float32")
    tokens = rng.integers(1, 7, (52, 4)) * (np.arange(4) < rng.integers(1, 5, (52, 1)))
    fields = {"x": x, "y": y, "side": rng.normal(size=(52, 2)), "flag": (y[:, :1] > 0).astype("float32")}
    fields |= {"w": rng.uniform(0, 3, 52), "tokens": tokens.astype("int32"), "tags": (tokens % 3).astype("int32")}
    fields |= {"kelvin": 280 + 10 * y, "kind": x[:, :3].argmax(axis=1), "token_w": rng.uniform(0, 3, (52, 4))}
    with h5py.File(path, "w") as file:
        file.update(fields)
    return path


@pytest.fixture(scope="session")
def make_dataset(source, tmp_path_factory):
    def make(names=None, **options):
        with h5py.File(source) as file:
            fields = {name: {"source": name} for name in names or file}
        if "kelvin" in fields:
            fields["kelvin"]["normalize"] = "standardize"
        folder = tmp_path_factory.mktemp("dataset")
        spec = ConvertSpec.model_validate({"files": str(source), "fields": fields, **options})
        (folder / "out").mkdir()
        with ThreadPoolExecutor(1) as pool:
            convert(spec, Conversion(base=folder, out=folder / "out", work=folder / "work", executor=pool, workers=1))
        return str(folder / "out")

    return make


@pytest.fixture(scope="session")
def dataset(make_dataset):
    """41 samples to train on and 11 to validate."""
    return make_dataset(split={"train": 41 / 52, "val": 11 / 52})


@pytest.fixture(scope="session")
def unvalidated(make_dataset):
    """The same 41 samples to train on, without the time that compiling a validation takes."""
    return make_dataset(["x", "y"], split={"train": 41 / 52, "test": 11 / 52})
