"""Which sample follows which, and how a model's outputs become its next inputs."""

import json

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.data.rollout import Rollout
from hpcdl.errors import HpcdlError
from tests.data.climate_files import series

STEP = {"now": {"source": "t"}, "next": {"source": "t", "shift": 1}}
STANDARD, MINMAX, LOG = {"normalize": "standardize"}, {"normalize": "minmax"}, {"normalize": ["log1p", "standardize"]}
WIRINGS = {
    "window": ({"x": {"source": "u", "window": 3, **STANDARD}}, {"y": {"source": "u", "shift": 3, **MINMAX}}, 1),
    "statistics by row and by level": (
        {"x": {"source": "u", "window": 2, "shift": -1, "channel_axis": 0, **STANDARD}},
        {"y": {"source": "/u", "shift": 1, "channel_axis": 0, **STANDARD}},
        1,
    ),
    "into a logarithm": ({"x": {"source": "u", **LOG}}, {"y": {"source": "u", "shift": 2}}, 2),
    "out of a logarithm": ({"x": {"source": "u", **MINMAX}}, {"y": {"source": "u", "shift": 1, **LOG}}, 1),
    "lagged inputs and a forcing": (
        {"old": {"source": "u", "shift": -3, **MINMAX}, "x": {"source": "u", **LOG}, "f": {"source": "v", "shift": 3}},
        {"y": {"source": "u", "shift": 3, **STANDARD}},
        3,
    ),
    "channels": (
        {"x": {"source": ["u", "w", "v"], "window": 2, **STANDARD}},
        {"y": {"source": ["v", "z", "u"], "shift": 2, **MINMAX}},
        1,
    ),
    "several rows at once": (
        {"x": {"source": "u", "window": 3, **STANDARD}, "s": {"source": "v", "shift": 2}},
        {"y": {"source": ["u", "v"], "shift": 3, "window": 2, **STANDARD}},
        2,
    ),
    "tiles": ({"x": {"source": "u", "tile": [1, 2]}}, {"y": {"source": "u", "tile": [1, 2], "shift": 1, **LOG}}, 1),
    "masks": (
        {"x": {"source": ["gaps", "u"], "window": 2, "missing": "mask", **STANDARD}},
        {"y": {"source": "gaps", "shift": 2, "missing": "mask", **MINMAX}},
        1,
    ),
    "a masked target and a filled input": (
        {"x": {"source": "gaps", "missing": 5, **STANDARD}},
        {"y": {"source": "gaps", "shift": 1, "missing": "mask", **MINMAX}},
        1,
    ),
    "made from others": (
        {"a": {"source": "u"}, "b": {"source": "v"}, "x": {"from": ["a", "b"], "window": 2, "shift": -1, **MINMAX}},
        {"y": {"from": "a", "shift": 1, **STANDARD}, "y2": {"source": "v", "shift": 1}},
        1,
    ),
}


def fields_file(lab):
    rng = np.random.default_rng(0)
    arrays = {name: rng.uniform(1, 9, (16, 2, 4)) * (1 + at) for at, name in enumerate("uvwz")}
    return lab.hdf5("f.h5", gaps=np.where(arrays["u"] > 6, np.nan, arrays["v"]), **arrays)


@pytest.mark.parametrize("name", WIRINGS)
def test_a_perfect_model_gets_the_inputs_of_the_later_samples(lab, name):
    inputs, targets, rows = WIRINGS[name]
    ds = open_dataset(lab.convert(fields_file(lab), inputs | targets))
    rollout = Rollout(ds, list(inputs), list(targets))
    assert (rollout.rows, rollout.warnings) == (rows, [])
    indices = rollout.starts(3)
    assert len(ds) - len(indices) == 2 * rows * (4 if name == "tiles" else 1)
    current = ds.take(indices)
    for _ in range(2):
        outputs, indices = ds.take(indices, list(targets)), rollout.later(indices)
        masks = [ds.masks[field] for field in targets if field in ds.masks]
        current = rollout.advance(current, outputs, ds.take(indices, rollout.from_data + masks))
        for field, expected in ds.take(indices, [*inputs, *rollout.masks.values()]).items():
            assert current[field].dtype == expected.dtype
            np.testing.assert_allclose(current[field], expected, rtol=1e-5, atol=1e-5)


def test_predicted_channels_come_from_the_model_and_the_others_from_the_data(lab):
    inputs, targets, _ = WIRINGS["channels"]
    ds = open_dataset(lab.convert(fields_file(lab), inputs | targets))
    raw, rollout = open_dataset(lab.out, raw=True), Rollout(ds, ["x"], ["y"])
    output = ds.take([5])["y"]
    found = ds.denormalize("x", rollout.advance(ds.take([0]), {"y": output}, ds.take([1]))["x"])[0]
    np.testing.assert_allclose(found[0], raw[1]["x"][0], rtol=1e-5)
    np.testing.assert_allclose(found[1, ..., 1], raw[1]["x"][1, ..., 1], rtol=1e-5)
    np.testing.assert_allclose(found[1, ..., ::2], raw[5]["y"][..., ::-2], rtol=1e-5)
    same = ds.denormalize("y", rollout.persistence(ds.take([0]))["y"])[0]
    np.testing.assert_allclose(same[..., ::-2], raw[0]["x"][1, ..., ::2], rtol=1e-5)
    assert np.isnan(same[..., 1]).all()


def followers(lab, *files, **keys):
    """By the time of each sample, that of the next one."""
    for number, times in enumerate(files):
        series(lab.folder / f"f{number}.nc", times, **keys.get("written", {}))
    ds = open_dataset(lab.convert("f*.nc", STEP, **{key: value for key, value in keys.items() if key != "written"}))
    times, later = ds[:]["now"].tolist(), Rollout(ds, ["now"], ["next"]).later(range(len(ds)))
    return [(time, times[at] if at >= 0 else None) for time, at in zip(times, later.tolist(), strict=True)]


def test_a_rollout_stops_at_a_gap_the_end_of_a_file_and_the_end_of_the_split(lab):
    assert followers(lab, [0, 1, 2, 4, 5, 6]) == [(0, 1), (1, None), (4, 5), (5, None)]
    assert followers(lab, [0, 1, 2], [2, 3, 4]) == [(0, 1), (1, None), (2, 3), (3, None)]
    assert followers(lab, range(8), [], split={"train": 0.5, "val": 0.5}, split_by="order")[-2:] == [(1, 2), (2, None)]


def test_a_rollout_goes_on_through_joined_files_in_the_order_of_time(lab):
    found = followers(lab, [3, 4], [0, 1, 2], [5], [7, 8, 9], [4, 5], join=True, overlap="last")
    assert found == [(0, 1), (1, 2), (2, 3), (3, 4), (4, None), (7, 8), (8, None)]


def test_a_rollout_stops_at_a_sample_that_was_left_out(lab):
    keep = lab.function("def f(batch): return batch['now'] != 2")
    assert followers(lab, range(6), where=keep) == [(0, 1), (1, None), (3, 4), (4, None)]


def test_a_dataset_that_does_not_list_its_series_is_taken_file_by_file(lab):
    followers(lab, [0, 1, 2], [3, 4, 5], join=True)
    manifest = json.loads((lab.out / "manifest.json").read_text())
    del manifest["series"]
    (lab.out / "manifest.json").write_text(json.dumps(manifest))
    rollout = Rollout(open_dataset(lab.out), ["now"], ["next"])
    assert rollout.later(range(5)).tolist() == [1, 2, -1, 4, -1]
    with pytest.raises(HpcdlError, match=r"4 steps are longer than the split 'train'.* allow 3 at most.* convert them"):
        rollout.starts(4)


def test_an_irregular_time_axis_is_refused_but_months_are_regular(lab):
    with pytest.raises(HpcdlError, match=r"'time' is irregular.* 0\.9 hours after 1 in f0\.nc, but by 1\.1 hours"):
        followers(lab, [0, 1, 1.9, 3, 4])
    assert followers(lab, [0, 1, 1.9, 3], times="ignore") == [(0, 1), (1, 1.9), (1.9, None)]
    months = [0, 31, 59, 90, 120]
    assert [later for _, later in followers(lab, months, written={"since": "days since 2021-01-01"})][:3] == months[1:4]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"y": {"source": "v", "shift": 1}}, "the target 'y' feeds no input: none of 'x' has the same source"),
        ({"y": {"source": "u", "shift": 1}}, "'y' feeds no input, as it is not later than the last row"),
        ({"y": {"source": "u", "shift": 4}}, "a step is 3 rows, so 'x' would next need row 3, which is in no input"),
        ({"y": {"source": "u", "shift": 2}, "y2": {"source": "u", "shift": 3}}, "equally many rows.* 'y' 1, 'y2' 2"),
        ({"x": {"source": "n"}, "y": {"source": "n", "shift": 1}}, "'x' holds whole numbers or classes"),
    ],
)
def test_targets_that_cannot_go_back_are_refused(lab, fields, message):
    file = lab.hdf5("f.h5", u=np.arange(9.0), v=np.arange(9.0), n=np.arange(9))
    ds = open_dataset(lab.convert(file, {"x": {"source": "u", "window": 2}} | fields))
    with pytest.raises(HpcdlError, match=message):
        Rollout(ds, ["x"], [name for name in fields if name != "x"])


def test_an_input_that_shows_later_steps_the_truth_gets_a_warning(lab):
    fields = {"x": {"source": "u"}, "edge": {"source": "u[:, 0]"}, "y": {"source": "u", "shift": 1}}
    fields["first"] = {"source": "u[0]", "per": "file"}
    rollout = Rollout(open_dataset(lab.convert(fields_file(lab), fields)), ["x", "edge", "first"], ["y"])
    (warning,) = rollout.warnings
    assert rollout.from_data == ["edge", "first"] and "'edge' is made from u[:, 0]" in warning
