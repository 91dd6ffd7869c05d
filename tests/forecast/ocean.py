"""A synthetic ocean with some land, and the steps that the tests of `predict` take with it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec
from tests.data.climate_files import write

CODE = Path(__file__).with_name("models.py")
FACTOR, STEPS = 0.8, 4
DEPTH = np.arange(12.0).reshape(3, 4)
LATITUDES, LONGITUDES = np.array([-20.0, 30.0, 75.0]), np.array([0.0, 90.0, 180.0, 270.0])
SEA = np.array([[1, 1, 0, 1], [1, 0, 0, 1], [1, 1, 1, 1]], bool)
AREA = np.cos(np.deg2rad(LATITUDES))[:, None]


def write_ocean(path, times, units="hours since 2020-01-25", calendar="standard", rows=slice(None)):
    """Returns the temperatures, which are NaN on land."""
    rng, shape = np.random.default_rng(0), (len(times), *SEA.shape)
    daily = np.sin(np.pi / 2 * np.arange(len(times)))[:, None, None]
    sst = np.where(SEA, 290 + 8 * AREA + daily + rng.normal(0, 0.3, shape).cumsum(axis=0), np.nan)
    axes = {
        "time": (np.array(times, float)[rows], {"units": units, "calendar": calendar}),
        "lat": (LATITUDES, {"units": "degrees_north"}),
        "lon": (LONGITUDES, {"units": "degrees_east"}),
    }
    others = {
        "sea": (tuple(axes), np.broadcast_to(SEA * 1.0, shape)[rows], {}),
        "warm": (tuple(axes), (sst > 296).astype("int32")[rows], {}),
        "wind": (tuple(axes), rng.normal(5, 2, shape)[rows], {"units": "m s-1"}),
    }
    write(path, sst[rows], axes, name="sst", units="K", others=others)
    return sst[rows]


def converted(out, files, fields=None, **keys):
    spec = ConvertSpec.model_validate({"files": str(files), "fields": fields or {}, **keys})
    out.mkdir()
    with ThreadPoolExecutor(1) as pool:
        convert(spec, Conversion(base=out.parent, out=out, work=out.with_suffix(".work"), executor=pool, workers=1))
    return str(out)


def untrained(data, model, inputs, targets, **keys):
    """A training that leaves the model's weights as they are."""
    still = {"loss": "mse", "optimizer": {"name": "SGD", "lr": 0.0}, "batch_size": 8}
    return {"data": data, "model": f"{CODE}:{model}", "inputs": inputs, "targets": targets, **still, **keys}


def rmse(errors, weights=1.0):
    known = ~np.isnan(errors)
    return np.sqrt(np.average(errors[known] ** 2, weights=np.broadcast_to(weights, errors.shape)[known]))


def results(launch):
    assert launch.outcome == 0
    return launch.record("out/results.json")
