"""The weights of the scores, and outputs that do not fit their targets."""

import h5py
import numpy as np
import pytest
import xarray as xr

from hpcdl.report.predictions import prediction_facts
from hpcdl.spec.predict import PredictSpec
from tests.forecast.ocean import AREA, FACTOR, SEA, results, rmse

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forecast")]


@pytest.fixture
def runs(launched):
    return launched["weights"]


@pytest.mark.parametrize(
    ("name", "weights", "label"), [("default", SEA, "sea"), ("area", SEA * AREA, "sea times cos(lat)")]
)
def test_scores_are_weighted_and_say_so(runs, name, weights, label):
    found = results(getattr(runs, name))
    assert found["weights"] == {"next": label}
    for part in (found, found["splits"]["train"]):
        mae = np.average(np.abs(runs.errors), weights=np.broadcast_to(weights, runs.errors.shape))
        assert part["errors"]["next"] == pytest.approx({"rmse": rmse(runs.errors, weights), "mae": mae}, 1e-5)
        assert part["errors_unweighted"] == results(runs.none)["errors"]
    page = " ".join(text for element in prediction_facts(found) for text in element.itertext())
    assert " weighted rmse of next" in page and "unweighted rmse of next" in page and f"weighted by {label}" in page
    (panel,) = getattr(runs, name).record("out/comparison.json")["panels"]
    assert len(panel["points"]) == 20 * SEA.sum()


def test_without_weights_the_scores_are_plain(runs):
    for found in (results(runs.none), results(runs.lacking)):
        assert found["errors"]["next"]["rmse"] == pytest.approx(rmse(runs.errors), 1e-5)
        assert not {"weights", "errors_unweighted"} & found.keys()
    assert "warnings" not in results(runs.none)
    assert "the data lacks the field 'sea'" in results(runs.lacking)["warnings"][0]


def test_each_target_has_its_own_weights_and_classes_have_them_too(runs):
    found, cold = results(runs.both), ~(runs.sst[:-1] > 296)
    assert found["weights"] == {"warm": "sea"}
    assert found["errors"]["next"] == results(runs.none)["errors"]["next"]
    assert found["errors"]["warm"]["accuracy"] == pytest.approx(cold[:, SEA].mean())
    assert found["errors_unweighted"] == {"warm": {"accuracy": pytest.approx(cold.mean())}}
    assert found["splits"]["train"]["scores"]["warm"]["iou"] == pytest.approx([cold[:, SEA].mean(), 0])


def test_r2_is_weighted(runs):
    with h5py.File(runs.file) as file:
        weights, true, predicted = file["wind"][:-1, 0, 0], runs.sst[:-1, 0, 1], FACTOR * runs.sst[:-1, 0, 0]
    r2 = 1 - (rmse(predicted - true, weights) / rmse(true - np.average(true, weights=weights), weights)) ** 2
    assert results(runs.point)["splits"]["train"]["scores"]["other"]["r2"] == pytest.approx(r2, 1e-4)


def test_weights_that_cannot_be_had_are_refused(runs):
    assert "area needs latitudes" in runs.no_latitude.outcome
    with pytest.raises(ValueError, match="expected none or"):
        PredictSpec.model_validate({"model": "m", "data": "d", "weights": "area"})


def test_an_output_in_another_shape_gets_a_warning(runs):
    flat, transposed = results(runs.flat), results(runs.transposed)
    assert flat["errors"] == results(runs.none)["errors"] and transposed["errors"] == {}
    (reshaped,), (unscored,) = flat["warnings"], transposed["warnings"]
    assert "shape (12,) for a sample, but its target 'next' has (3, 4). It was reshaped" in reshaped
    assert "shape (4, 3)" in unscored and "is not scored" in unscored
    with h5py.File(runs.transposed.out / "predictions.h5") as file:
        assert file["next"].shape == (20, 4, 3)
    as_given = xr.load_dataset(runs.transposed_netcdf.out / "predictions.nc").next
    assert as_given.dims == ("time", "next_axis0", "next_axis1") and "units" not in as_given.attrs
