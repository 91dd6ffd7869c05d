"""Rollouts, their scores and their files, against a loop in NumPy and xarray's own arithmetic."""

import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import hpcdl
from tests.forecast.ocean import AREA, DEPTH, LATITUDES, SEA, STEPS, results, rmse
from tests.report.conftest import browser  # noqa: F401
from tests.report.records import WrittenRun
from tests.report.test_page import assert_well_drawn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forecast")]


@pytest.fixture
def runs(launched):
    return launched["rollouts"]


def opened(launch):
    assert launch.outcome == 0
    (path,) = launch.out.glob("predictions.*")
    return xr.load_dataset(path)


def by_hand(source, first, steps=STEPS, forced=False):
    """The forecast whose first step is valid at this time."""
    sst, row = source.sst.values, int(np.flatnonzero(source.time.values == np.datetime64(first))[0]) if first else 60
    statistics = np.concatenate([sst[:38], sst[1:39]])
    mean, std, low, high = np.nanmean(statistics), np.nanstd(statistics), np.nanmin(sst[2:40]), np.nanmax(sst[2:40])
    rows = list(sst[row - 2 : row])
    for at in range(row, row + steps):
        value = 0.8 * (rows[-1] - mean) / std + 0.1 * (rows[-2] - mean) / std
        value += 0.05 * source.wind.values[at - 1] if forced else 0.2 * np.sin(np.pi / 2 * at) + 0.01 * DEPTH
        rows.append(low + (high - low) * (0.6 + 0.25 * value))
    return np.array(rows[2:])


@pytest.mark.parametrize("name", ["netcdf", "zarr"])
def test_xarray_opens_a_rollout_with_its_dates_coordinates_and_units(runs, name):
    p = opened(getattr(runs, name)).next
    assert p.dims == ("time", "lead", "lat", "lon") and p.units == "K" and p.lead.values.tolist() == [1, 2, 3, 4]
    assert p.lat.values.tolist() == LATITUDES.tolist() and p.lon.units == "degrees_east"
    assert np.array_equal(p.time, runs.source.time[np.r_[2:40, 42:52, 54:60]])
    assert (p.valid_time == p.time + (p.lead - 1) * np.timedelta64(6, "h")).all()
    assert p.split.values.tolist() == ["train"] * 38 + ["val"] * 10 + ["test"] * 6
    for time in p.time.values:
        np.testing.assert_allclose(p.sel(time=time), by_hand(runs.source, time), rtol=1e-5)
    assert (p.notnull() == SEA).all()


def errors_by_lead(runs, p, split, forecast, weights=1.0):
    """Over the starts whose truth is in the split."""
    sst, p = runs.source.sst, p.sel(time=p.split == split)
    p = p.assign_coords(
        valid_time=p.valid_time.where(p.valid_time <= p.time[-1], p.time[-1]), is_in=p.valid_time <= p.time[-1]
    )
    training = sst.isel(time=slice(2, 40))
    if forecast == "persistence":
        p = p.copy(data=np.broadcast_to(sst.sel(time=p.time.values - np.timedelta64(6, "h")).values[:, None], p.shape))
    elif forecast == "climatology":
        means = training.groupby(100 * training.time.dt.month + training.time.dt.hour).mean()
        (key,) = set(means.dims) - {"lat", "lon"}
        p = p.copy(data=means.sel({key: 100 * p.valid_time.dt.month + p.valid_time.dt.hour}).values)
    errors = (sst.sel(time=p.valid_time) - p).where(p.is_in)
    return [rmse(errors.sel(lead=lead).values, weights) for lead in p.lead.values]


@pytest.mark.parametrize("forecast", ["rmse", "persistence", "climatology"])
def test_scores_equal_those_computed_with_xarray(runs, forecast):
    p, found = opened(runs.netcdf).next, results(runs.netcdf)
    for split in ("train", "val", "test"):
        expected = errors_by_lead(runs, p, split, forecast)
        assert found["splits"][split]["leads"]["next"][forecast] == pytest.approx(expected, 1e-5)
    weighted = results(runs.hdf5)
    assert weighted["leads"]["next"][forecast] == pytest.approx(errors_by_lead(runs, p, "val", forecast, AREA), 1e-5)
    assert weighted["leads"]["next"]["starts"] == [10, 9, 8, 7] and found["leads"]["next"]["starts"] == [54, 51, 48, 45]
    assert found["step"] == {"rows": 1, "seconds": 21600} and "warnings" not in found


def test_without_a_rollout_subtracting_from_the_source_gives_the_errors(runs):
    p = opened(runs.one_step).next
    assert p.dims == ("time", "lat", "lon")
    errors = results(runs.one_step)["errors"]
    assert errors["next"]["rmse"] == pytest.approx(rmse((runs.source.sst - p).values), 1e-5)
    assert errors["next"] == pytest.approx(results(runs.netcdf)["errors"]["next"])


def test_hdf5_has_the_leads_on_its_second_axis(runs):
    p = opened(runs.netcdf).next
    with h5py.File(runs.hdf5.out / "predictions.h5") as file:
        np.testing.assert_allclose(file["next"][()], p.sel(time=p.split == "val"), rtol=1e-6)
        assert file["origin/index"][()].tolist() == list(range(40, 50))


def test_a_forecast_from_the_last_rows_of_a_file(runs):
    expected, p = by_hand(runs.source, None), opened(runs.last).next
    np.testing.assert_allclose(p, [expected], rtol=1e-5)
    assert p.valid_time.values.astype("datetime64[h]").astype(str).tolist() == [
        [f"2020-02-09T{hour:02}" for hour in (0, 6, 12, 18)]
    ]
    assert results(runs.last)["leads"]["next"]["rmse"] == [None] * STEPS
    with h5py.File(runs.last_plain.out / "predictions.h5") as file:
        np.testing.assert_allclose(file["next"][()], expected[:1], rtol=1e-5)
    np.testing.assert_allclose(opened(runs.week).next[-1, :STEPS], expected, rtol=1e-5)


def test_new_files_are_scored_against_the_trainings_climatology_as_far_as_they_reach(runs):
    found, sst = results(runs.week), runs.source.sst
    assert found["leads"]["next"]["starts"] == [8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0, 0]
    assert "only up to lead 8 of 12" in found["warnings"][0]
    february = sst.sel(time=slice("2020-02-01", "2020-02-03")).groupby("time.hour").mean()
    expected = rmse((sst[-8:].groupby("time.hour") - february).values)
    assert found["leads"]["next"]["climatology"][0] == pytest.approx(expected, 1e-5)
    plain = results(runs.week_plain)
    assert plain["samples"] == 8 and plain["errors"]["next"] == pytest.approx(found["errors"]["next"])
    assert "the last rows give 1 more sample" in plain["warnings"][0]


def test_a_forcing_comes_from_the_later_time_and_ends_the_forecast_with_the_split(runs):
    p = opened(runs.forced).next
    for time in p.time.values:
        expected = by_hand(runs.source, time, forced=True)
        expected[(p.valid_time.sel(time=time) > p.time[-1]).values] = np.nan
        np.testing.assert_allclose(p.sel(time=time), expected, rtol=1e-5)


def test_an_input_that_is_filled_with_a_number_stays_so(runs):
    values = runs.source.sst.values[:-1]
    for lead in (1, 2):
        filled = np.nan_to_num(values)
        values = np.where(SEA, 0.8 * filled + 0.1 * filled.mean(axis=(1, 2), keepdims=True), np.nan)
        np.testing.assert_allclose(opened(runs.filled).next.sel(lead=lead), values, rtol=1e-5)


def test_stacked_sources_keep_their_units_and_tiles_their_coordinates(runs):
    p, source = opened(runs.tiled), runs.source
    assert (p.next_sst.units, p.next_wind.units) == ("K", "m s-1") and p.next_wind.dims[:2] == ("sample", "lead")
    assert p.lon.values[:2].tolist() == [[0, 90], [180, 270]]
    first = p.isel(lead=0)
    errors = source.wind.sel(time=first.time, lat=first.lat, lon=first.lon) - first.next_wind
    wind = results(runs.tiled)["leads"]["next"]["channels"]["wind"]
    assert wind["rmse"][0] == pytest.approx(rmse(errors.values), 1e-5) and wind["units"] == "m s-1"
    assert wind["persistence"][0] == pytest.approx(rmse(source.wind.diff("time").values), 1e-5)
    later = source.wind[1:]
    departures = later.groupby(100 * later.time.dt.month + later.time.dt.hour).map(
        lambda each: each - each.mean("time")
    )
    assert wind["climatology"][0] == pytest.approx(rmse(departures.values), 1e-5)


def test_another_calendar_keeps_its_dates_and_has_a_monthly_climatology(runs):
    p, sst = opened(runs.months).next, xr.load_dataset(runs.folder / "months.nc").sst
    assert str(p.valid_time.values[-1, -1]) == "2003-05-16 00:00:00" and p.time.dt.calendar == "360_day"
    errors = sst.sel(time=p.time).groupby("time.month") - sst[1:30].groupby("time.month").mean()
    assert results(runs.months)["leads"]["next"]["climatology"][0] == pytest.approx(rmse(errors.values), 1e-5)


def test_targets_of_other_times_and_classes_get_dimensions_of_their_own(runs):
    p = opened(runs.kinds)
    assert p.warm.dims == ("time_2", "class", "lat", "lon") and p.warm_class.dims == ("time_2", "lat", "lon")
    assert np.array_equal(p.time, runs.source.time[1:]) and np.array_equal(p.time_2, runs.source.time[:-1])
    xr.testing.assert_identical(opened(runs.unlabelled).warm, p.warm)


def test_refusals(runs):
    assert "12 steps are longer than the split 'val'" in runs.too_long.outcome and "'wind'" in runs.too_long.outcome
    assert "the target 'next' feeds no input" in runs.unfed.outcome
    assert "is irregular" in runs.uneven.outcome
    assert "the scores of classes for 'warm'" in runs.classes_fed.outcome


def test_a_loaded_model_takes_files_sources_or_samples(runs, tmp_path):
    model, source = hpcdl.load_model(shutil.copytree(runs.fit_free.out, tmp_path / "moved")), runs.source
    state, week = np.random.get_state()[1].copy(), opened(runs.week).next[:, :STEPS]
    recent = source.isel(time=slice(-10, None))
    upside_down = recent.isel(lat=slice(None, None, -1))
    upside_down["sst"] = (upside_down.sst - 273.15).assign_attrs(units="degC")
    for data in (runs.folder / "week.nc", upside_down, {"sst": recent.sst.values, "time": recent.time.values}):
        found = model.predict(data, rollout=STEPS)
        np.testing.assert_allclose(found["next"], week, rtol=1e-5)
        assert np.array_equal(found["time"], week.valid_time)
    assert np.array_equal(state, np.random.get_state()[1])
    np.testing.assert_allclose(model.predict([runs.folder / "last.nc"])["next"], week[-1:, 0], rtol=1e-5)
    samples = {"past": source.sst.values[None, -2:], "clock": [[0.0, 1.0]], "depth": DEPTH[None]}
    np.testing.assert_allclose(model.predict(samples)["next"], week[-1:, 0], rtol=1e-5)
    for data, keys, words in [
        ({"temperature": DEPTH}, {}, "needs the sources sst"),
        (samples | {"past": DEPTH}, {}, r"the model takes \(samples, 2, 3, 4\)"),
        (samples, {"rollout": 2}, "needs files or sources"),
        (runs.file, {"rollout": 0}, "a number of steps"),
        (runs.file, {"jion": True}, "did you mean 'join'"),
        (tmp_path / "none.nc", {}, "no file matches"),
    ]:
        with pytest.raises(hpcdl.HpcdlError, match=words):
            model.predict(data, **keys)
    with pytest.raises(hpcdl.HpcdlError, match="is not the output of a train step"):
        hpcdl.load_model(runs.data)


def test_the_report_draws_the_leads_and_maps_with_north_up_and_land_blank(runs, browser, tmp_path):  # noqa: F811
    run = WrittenRun(tmp_path)
    for name in ("hdf5", "last", "kinds"):
        files = {file: getattr(runs, name).record(f"out/{file}") for file in ("results.json", "comparison.json")}
        run.step(name, "predict", files=files)
    browser.open(run.draw())
    assert_well_drawn(browser)
    assert (
        browser.each(
            "svg[aria-label='next: weighted RMSE in K, val'] path.line", "e.getAttribute('d').split('L').length"
        )
        == [STEPS] * 3
    )
    assert "lead in hours" in browser.each("svg text") and {"persistence", "climatology"} <= set(
        browser.each(".legend span")
    )
    assert browser.each("h3")[:3] == [
        "next, val, lead 1, valid at 2020-02-04 12:00",
        "next, val, lead 4, valid at 2020-02-05 06:00",
        "next, train, lead 1, valid at 2020-02-09",
    ]
    assert browser.each(".maps", "e.children.length") == [3, 3, 1, 1, 3, 3]
    assert {"75°N", "20°S", "270°E", "wrong"} <= set(browser.each(".maps text")) and "K" in browser.each(
        ".maps text title"
    )
    painted = """[0, 1, 2].map(y => [0, 1, 2, 3].map(x =>
        [...e.children].some(path => path.isPointInStroke(new DOMPoint(x + 0.5, y)))))"""
    assert browser.each(".maps svg svg", painted)[:3] == [SEA[::-1].tolist()] * 3
