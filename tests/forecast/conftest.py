"""Trainings and predictions in PyTorch, all in one launch of three ranks."""

import json
from types import SimpleNamespace

import netCDF4
import numpy as np
import pytest
import xarray as xr

from tests.forecast.ocean import CODE, DEPTH, FACTOR, LATITUDES, LONGITUDES, STEPS, converted, untrained, write_ocean
from tests.train.launches import Launch, run_together

FILLED = {
    "now": {"source": "sst", "missing": 0},
    "next": {"source": "sst", "missing": 0, "shift": 1},
    "warm": {"source": "warm"},
    "point": {"source": "sst[:, 0, 0]"},
}


def plan_weights(folder):
    made = {}
    sst = write_ocean(file := folder / "ocean.nc", 6 * np.arange(21))
    more = {"sea": {"source": "sea"}, "wind": {"source": "wind[:, 0, 0]"}, "other": {"source": "sst[:, 0, 1]"}}
    data = converted(folder / "data", file, FILLED | more)

    def train(name, *arguments, **keys):
        made[f"fit_{name}"] = Launch.of(folder / f"fit_{name}", untrained(data, *arguments, **keys))

    def predict(name, model, data=data, **keys):
        made[name] = Launch.of(folder / name, {"model": str(made[f"fit_{model}"].out), "data": data, **keys}, "predict")

    train("sea", "Damped", "now", "next", weights="sea")
    train("both", "Both", "now", ["next", "warm"], loss=["mse", "cross_entropy"], weights={"warm": "sea"})
    train("point", "Damped", "point", "other", weights="wind")
    for layout in ("flat", "transposed"):
        train(layout, "Damped", "now", "next", args={"layout": layout}, loss=f"{CODE}:any_layout")
        predict(layout, layout)
    predict("transposed_netcdf", "transposed", format="netcdf")
    predict("default", "sea")
    predict("none", "sea", weights="none")
    predict("area", "sea", weights={"area": True})
    predict("lacking", "sea", converted(folder / "lacking_data", file, FILLED))
    predict("both", "both")
    predict("point", "point", format="zarr")
    bare = {"now": FILLED["now"], "next": FILLED["next"] | {"map": f"{CODE.with_name('maps.py')}:unchanged"}}
    predict("no_latitude", "sea", converted(folder / "bare", file, bare), weights={"area": True})
    filled = np.nan_to_num(sst)
    return SimpleNamespace(**made, sst=sst, errors=FACTOR * filled[:-1] - filled[1:], file=file)


HOURS = 6.0 * np.arange(60)
"""The hours run from 25 January to 8 February."""
SPLIT = {
    "train": {"until": "2020-02-03"},
    "val": {"from": "2020-02-04", "until": "2020-02-06"},
    "test": {"from": "2020-02-07"},
}
MASKED = {"missing": "mask", "normalize": "standardize"}
FIELDS = {
    "past": {"source": "sst", "window": 2, **MASKED},
    "next": {"source": "sst", "shift": 2, "missing": "mask", "normalize": "minmax"},
    "clock": {"clock": ["hour_of_day"], "shift": 2},
    "wind": {"source": "wind", "shift": 1},
}


def plan_rollouts(folder):
    made = {}
    write_ocean(file := folder / "ocean.nc", HOURS)
    write_ocean(folder / "last.nc", HOURS, rows=slice(-2, None))
    write_ocean(folder / "week.nc", HOURS, rows=slice(-10, None))
    write_ocean(folder / "uneven.nc", HOURS + np.arange(60) % 2 / 2)
    xr.Dataset({"depth": (("lat", "lon"), DEPTH)}, {"lat": LATITUDES, "lon": LONGITUDES}).to_netcdf(folder / "depth.nc")
    fields = FIELDS | {"depth": {"source": "depth", "files": "depth.nc", "per": "file"}}
    data = converted(folder / "data", file, fields, split=SPLIT)
    last, week, uneven = (
        converted(folder / f"{n}_data", folder / f"{n}.nc", like=data) for n in ("last", "week", "uneven")
    )
    (folder / "depth.nc").unlink()

    def train(name, data, *arguments, **keys):
        made[f"fit_{name}"] = Launch.of(folder / f"fit_{name}", untrained(data, *arguments, **keys))

    def predict(name, model, data=data, **keys):
        made[name] = Launch.of(folder / name, {"model": str(made[f"fit_{model}"].out), "data": data, **keys}, "predict")

    train("free", data, "Stepper", ["past", "clock", "depth"], "next")
    train("forced", data, "Stepper", {"past": "past", "wind": "wind"}, "next")
    train("unfed", data, "Damped", "wind", "next")
    predict("netcdf", "free", rollout=STEPS, format="netcdf", batch_size=5)
    predict("zarr", "free", rollout=STEPS, format="zarr")
    predict("hdf5", "free", rollout=STEPS, split="val", weights={"area": True})
    predict("one_step", "free", format="netcdf")
    predict("last", "free", last, rollout=STEPS, format="netcdf")
    predict("last_plain", "free", last)
    predict("week", "free", week, rollout=12, format="netcdf")
    predict("week_plain", "free", week)
    predict("forced", "forced", rollout=STEPS, split="val", format="netcdf")
    predict("too_long", "forced", rollout=12, split="val")
    predict("unfed", "unfed", rollout=2)
    predict("uneven", "free", uneven, rollout=2)

    both = {"source": ["sst", "wind"], **MASKED, "channel_axis": -1, "tile": [3, 2]}
    tiled = converted(folder / "tiled_data", file, {"now": both, "next": both | {"shift": 1}})
    train("tiled", tiled, "Damped", "now", "next")
    predict("tiled", "tiled", tiled, rollout=2, format="netcdf")

    write_ocean(folder / "months.nc", 15 + 30 * np.arange(40), "days since 2000-01-01", "360_day")
    monthly = {"now": {"source": "sst", **MASKED}, "next": {"source": "sst", "shift": 1, **MASKED}}
    months = converted(folder / "months_data", folder / "months.nc", monthly, split={"train": 0.75, "test": 0.25})
    train("months", months, "Damped", "now", "next")
    predict("months", "months", months, rollout=2, split="test", format="zarr")

    filled = converted(
        folder / "filled_data", file, {"now": FILLED["now"], "next": FILLED["next"] | {"missing": "mask"}}
    )
    train("filled", filled, "Smoothed", "now", "next")
    predict("filled", "filled", filled, rollout=2, format="netcdf")

    kinds = {"now": monthly["now"], "next": monthly["next"], "warm": {"source": "warm"}}
    shuffled = converted(folder / "kinds_data", file, kinds)
    train("kinds", shuffled, "Both", "now", ["next", "warm"], loss=["mse", "cross_entropy"])
    predict("kinds", "kinds", shuffled, format="netcdf")
    predict(
        "unlabelled",
        "kinds",
        converted(folder / "bare", file, {"now": kinds["now"], "next": kinds["next"]}),
        format="zarr",
    )
    predict("classes_fed", "kinds", shuffled, rollout=2)
    return SimpleNamespace(**made, folder=folder, file=file, source=xr.load_dataset(file), data=data)


def plan_ensembles(folder):
    made = {}
    write_ocean(file := folder / "ocean.nc", HOURS[:16])
    with netCDF4.Dataset(file, "a") as ocean:
        ocean["wind"][:] = np.abs(ocean["wind"][:])
    logged = {"source": ["sst", "wind"], "missing": "mask", "normalize": ["log1p", "standardize"], "channel_axis": -1}
    stacked = converted(folder / "stacked_data", file, {"now": logged, "next": logged | {"shift": 1}})
    plain = {"source": "sst", **MASKED}
    fields = {"now": plain, "next": plain | {"shift": 1}, "warm": {"source": "warm"}, "next_spread": plain}
    data = converted(folder / "data", file, fields)
    fewer = converted(folder / "fewer_data", file, fields, split={"train": 0.5, "test": 0.5})

    def ensemble(name, trainings, alone=False, **keys):
        """Lays the trainings' outputs out as a step with foreach does."""
        (model := folder / f"{name}_model").mkdir()
        members = [{"name": f"{number:04}", "item": {}} for number in range(len(trainings))]
        (model / "results.json").write_text(json.dumps({"members": members}))
        keys["data"] = trainings[0]["data"]
        for number, training in enumerate(trainings):
            fit = made[f"fit_{name}{number}"] = Launch.of(folder / f"fit_{name}{number}", training)
            (model / f"{number:04}").symlink_to(fit.out)
            if alone:
                spec = {"model": str(fit.out), **keys}
                made[f"{name}{number}"] = Launch.of(folder / f"{name}{number}", spec, "predict")
        made[name] = Launch.of(folder / name, {"model": str(model), **keys}, "predict")

    def members(factors, data=data, targets="next", scores=0, **keys):
        return [
            untrained(data, "Member", "now", targets, args={"factor": f, "scores": scores}, **keys) for f in factors
        ]

    ensemble("rolled", members([0.3, 0.9, 1.4], stacked), alone=True, rollout=3, format="netcdf")
    both = {"targets": ["next", "warm"], "scores": 2}
    ensemble("classes", members([0.3, -2.0], **both, loss=["mse", "cross_entropy"]), alone=True, format="zarr")
    binary = members([0.3, -2.0], targets=["next", "warm"], scores=1, loss=["mse", "binary_cross_entropy"])
    ensemble("binary", binary, alone=True, format="zarr")
    ensemble("unknown_scores", members([0.3], **both, loss=["mse", f"{CODE}:own_cross_entropy"]))
    ensemble("other_targets", members([0.3]) + members([0.3], targets="next_spread"))
    ensemble("other_statistics", members([0.3]) + members([0.3], fewer))
    ensemble("same_name", members([0.3], targets=["next", "next_spread"], scores=1))
    ensemble("single", members([0.3]))
    return SimpleNamespace(**made, folder=folder, file=file, source=xr.load_dataset(file))


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    plans = {"weights": plan_weights, "rollouts": plan_rollouts, "ensembles": plan_ensembles}
    made = {name: plan(tmp_path_factory.mktemp(name)) for name, plan in plans.items()}
    run_together(3, [each for runs in made.values() for each in vars(runs).values() if isinstance(each, Launch)])
    return made
