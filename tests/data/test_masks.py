"""`missing: mask`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError


@pytest.fixture
def sea(lab):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((12, 4, 6)) < 0.3, np.nan, rng.normal(300, 2, (12, 4, 6))).astype("f4")
    lab.hdf5("a.h5", sst=values, land=np.arange(12))
    return values


@pytest.mark.parametrize("keys", [{}, {"compression": "zstd"}, {"format": "tfrecord"}], ids=str)
def test_missing_values_stay_out_of_the_statistics_and_load_as_zero(lab, sea, keys):
    fields = {
        "x": {"source": "sst", "missing": "mask", "normalize": "standardize"},
        "plain": {"source": "sst", "missing": "mask"},
    }
    ds = open_dataset(lab.convert("a.h5", fields, **keys))
    assert ds.masks == {"x": "x_mask", "plain": "plain_mask"}
    assert (ds.shapes["x_mask"], ds.dtypes["x_mask"]) == ((4, 6), np.float32)
    assert_allclose(ds[:]["x"], np.nan_to_num((sea - np.nanmean(sea)) / np.nanstd(sea)), atol=1e-4)
    assert_array_equal(ds[:]["plain"], np.nan_to_num(sea))
    assert_array_equal(ds.take([5, 2], ["x_mask"])["x_mask"], ~np.isnan(sea[[5, 2]]))
    assert_array_equal(lab.read()["x"], sea)
    assert_array_equal(next(ds.batches(12))["plain_mask"], lab.read()["x_mask"])


def test_a_field_keeps_its_name_and_the_mask_takes_another(lab, sea):
    ds = open_dataset(lab.convert("a.h5", {"x": {"source": "sst", "missing": "mask"}, "x_mask": {"source": "land"}}))
    assert_array_equal(ds[:]["x_mask"], np.arange(12))
    assert_array_equal(ds[:][ds.masks["x"]], ~np.isnan(sea))


def test_padding_is_masked_and_text_is_refused(lab, sea):
    ds = open_dataset(lab.convert("a.h5", {"x": {"source": "sst", "missing": "mask", "pad": 5, "window": 2}}))
    assert_array_equal(ds[3]["x_mask"], np.pad(~np.isnan(sea[3:5]), [(0, 0), (0, 1), (0, 0)]))
    (lab.folder / "a.csv").write_text("kind,size\nred,1\nblue,2\n")
    with pytest.raises(HpcdlError, match="field 'x': it is text, which cannot be masked"):
        lab.values("a.csv", "kind", missing="mask")


def test_the_land_of_a_real_ocean_is_masked(lab, corpus):
    field = {"source": "tos", "missing": "mask", "normalize": "standardize"}
    batch = open_dataset(lab.convert(corpus / "netcdf/nemo/*.nc", {"x": field}))[:]
    sea = batch["x"][batch["x_mask"] == 1].astype(float)
    assert_allclose([batch["x_mask"].mean(), sea.mean(), sea.std()], [0.55, 0, 1], atol=0.005)
