"""Sources that are chunked along the samples."""

import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.data.climate_files import write


@pytest.mark.parametrize(("container", "compressed"), [("NETCDF4", True), ("NETCDF4", False), ("zarr", True)])
def test_chunks_along_time_give_the_same_samples(lab, monkeypatch, container, compressed):
    values = np.random.default_rng(0).integers(0, 100, (300, 90, 110)).astype("i2")
    monkeypatch.setattr("hpcdl.data.convert.rechunk._SLAB_BYTES", 1 << 20)
    if container == "zarr":
        axes = {"time": range(300), "y": range(90), "x": range(110)}
        write(lab.folder / "a", values, axes, container="zarr", chunks=(250, 16, 20), missing_value=7)
    else:
        with netCDF4.Dataset(lab.folder / "a", "w") as file:
            dims = [file.createDimension(dim, size) for dim, size in zip("tyx", values.shape, strict=True)]
            file.createVariable("t", "i2", dims, zlib=compressed, complevel=1, chunksizes=(250, 16, 20), fill_value=7)[
                :
            ] = values
    stages = set()
    fields = {
        "x": {"source": "t[:, 2:, ::-1]", "tile": [44, 110], "missing": -1},
        "y": {"source": "t[:, 5, ::3]", "shift": 1, "missing": -1},
    }
    lab.convert("a", fields, job={"progress": lambda what, done, total: stages.add(what)})
    values[values == 7] = -1
    assert_array_equal(lab.read()["x"].reshape(299, 88, 110), values[:-1, 2:, ::-1])
    assert_array_equal(lab.read()["y"][::2], values[1:, 5, ::3])
    assert ("unpacking chunks" in stages, list(lab.work.rglob("*.tmp"))) == (compressed, [])
