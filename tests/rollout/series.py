"""Synthetic series with missing values, and a hand-written loop that trains on them without hpcdl's loader."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from hpcdl import open_dataset
from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec

HERE = Path(__file__).parent
GRID, HIDDEN = (3, 4), 6
FILES = {"train": {"a": 9, "b": 8}, "val": {"c": 8}}
"""Rows. They give 9 rollouts of three steps, so batches of 4 end with one that leaves ranks without samples."""
FIELDS = {
    "past": {"source": ["u", "v"], "window": 2, "normalize": "standardize", "missing": "mask"},
    "next": {"source": ["u", "v"], "shift": 2, "normalize": "minmax", "missing": "mask"},
    "sun": {"source": "sun", "shift": 2},
    "area": {"source": "area", "shift": 2},
    "full": {"source": "full", "window": 2, "normalize": "standardize"},
    "full_next": {"source": "full", "shift": 2, "normalize": "minmax"},
}
WHOLE = {"inputs": ["full", "sun"], "targets": "full_next"}
"""Without missing values."""
APART = ("downpour", "easgd", "local_sgd")


def rows_of(name):
    """Land is always missing, and clouds come and go."""
    rng, rows = np.random.default_rng(ord(name)), (FILES["train"] | FILES["val"])[name]
    full = np.stack([280 + 5 * rng.normal(size=(rows, *GRID)), rng.uniform(0, 3, (rows, *GRID))], axis=-1)
    state = np.where(rng.random(full.shape) < rng.uniform(0, 0.6, (rows, 1, 1, 1)), np.nan, full)
    state[:, 0, 0] = np.nan
    others = {"sun": rng.normal(size=(rows, 2)), "area": rng.uniform(0.5, 2, (rows, *GRID))}
    return {"u": state[..., 0], "v": state[..., 1], "full": full[..., :1] / 100 + full / 50} | others


def make_dataset(folder):
    for name in FILES["train"] | FILES["val"]:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.update(rows_of(name))
    files = [{"glob": f"{name}.h5", "split": split} for split, names in FILES.items() for name in names]
    (folder / "out").mkdir()
    with ThreadPoolExecutor(1) as pool:
        job = Conversion(base=folder, out=folder / "out", work=folder / "work", executor=pool, workers=1)
        convert(ConvertSpec.model_validate({"files": files, "fields": FIELDS}), job)
    return str(folder / "out")


def first_weights():
    """Two dense layers, as kernel, bias, kernel, bias."""
    rng, points = np.random.default_rng(1), 2 * np.prod(GRID)
    shapes = [(2 * points + 2, HIDDEN), (HIDDEN,), (HIDDEN, points), (points,)]
    return [rng.normal(0, 0.2, shape).astype("float32") for shape in shapes]


def spec_for(framework, dataset, model="build", rate=0.3, **keys):
    spec = {"data": dataset, "model": f"{HERE}/{framework}_code.py:{model}", "framework": framework}
    spec |= {"inputs": ["past", "sun"], "targets": "next", "batch_size": 4, "epochs": 2, "shuffle": False}
    if framework == "torch":
        spec |= {"loss": "mse", "metrics": ["mae", "rmse"], "optimizer": {"name": "SGD", "lr": rate}}
    else:
        spec |= {"args": {"rate": rate} | keys.pop("args", {}), "xla": False}
    return {key: value for key, value in (spec | keys).items() if value is not None}


def trained_weights(launch):
    if not (launch.out / "model.pt").exists():
        arrays = launch.weights()
        return [arrays[name] for name in sorted(arrays) if name.startswith("layers/dense")]
    import torch

    return [tensor.numpy() for tensor in torch.load(launch.out / "model.pt", weights_only=True).values()]


def by_hand(spec, rate=0.3, rates=None, loss_by_sample=False):
    """The weights, the last gradients and each epoch's metrics, in float64. `rates` gives each update's own."""
    import torch

    (past, _), target, encodings = spec["inputs"], spec["targets"], open_dataset(spec["data"]).normalization
    seen, wanted = ({k: torch.tensor(v) for k, v in encodings[n]["statistics"].items()} for n in (past, target))
    weights = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in first_weights()]
    lengths = spec.get("rollout", 1)
    lengths = lengths if isinstance(lengths, dict) else {1: lengths}

    def batches(split, steps):
        files = [rows_of(name) for name in FILES[split]]
        for file in files:
            file["state"] = file["full"] if past == "full" else np.stack([file["u"], file["v"]], axis=-1)
        pieces = [(file, slice(at, at + 2 + steps)) for file in files for at in range(len(file["sun"]) - 1 - steps)]
        for first in range(0, len(pieces), spec["batch_size"]):
            some = pieces[first : first + spec["batch_size"]]
            yield [torch.tensor(np.stack([file[n][rows] for file, rows in some])) for n in ("state", "sun", "area")]

    def roll_out(state, sun, area, sums):
        window, losses = ((state[:, :2] - seen["mean"]) / seen["std"]).nan_to_num(0), []
        for row in range(2, state.shape[1]):
            hidden = torch.tanh(torch.cat([window.flatten(1), sun[:, row]], 1) @ weights[0] + weights[1])
            output = (hidden @ weights[2] + weights[3]).reshape(-1, *GRID, 2)
            span, valid = wanted["max"] - wanted["min"], ~state[:, row].isnan()
            errors = (output - ((state[:, row] - wanted["min"]) / span).nan_to_num(0)) * valid
            squares = errors**2 * (area[:, row, ..., None] if "weights" in spec else 1)
            losses.append(squares.mean() if loss_by_sample else squares.sum() / valid.sum())
            sums += [0, 0, errors.abs().sum().item(), (errors**2).sum().item(), valid.sum().item()]
            again = (output * span + wanted["min"] - seen["mean"]) / seen["std"] * valid
            window = torch.stack([window[:, 1], again], 1)
        loss = sum(losses) / len(losses)
        sums[:2] += [loss.item() * len(state), len(state)]
        return loss

    history = []
    for epoch in range(1, spec["epochs"] + 1):
        steps, line = lengths[max(first for first in lengths if first <= epoch)], {}
        for split, prefix in (("train", ""), ("val", "val_")):
            sums = np.zeros(5)
            for batch in batches(split, spec.get("val_rollout", max(lengths.values())) if prefix else steps):
                loss = roll_out(*batch, sums)
                if not prefix:
                    gradients, rate = torch.autograd.grad(loss, weights), next(rates) if rates else rate
                    for weight, gradient in zip(weights, gradients, strict=True):
                        weight.data -= rate * gradient
            figures = {"loss": sums[0] / sums[1], "mae": sums[2] / sums[4], "rmse": (sums[3] / sums[4]) ** 0.5}
            line |= {prefix + name: value for name, value in figures.items()}
        history.append(line)
    return [weight.detach().numpy() for weight in weights], [each.numpy() for each in gradients], history


def assert_as_by_hand(launch, spec, **options):
    assert launch.outcome == 0
    weights, _, history = by_hand(spec, **options)
    for found, expected in zip(trained_weights(launch), weights, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    for line, expected in zip(launch.history(), history, strict=True):
        np.testing.assert_allclose([line[name] for name in expected], list(expected.values()), rtol=0, atol=1e-5)


def across_groups(framework, dataset):
    """For three groups. They ride on the launches of tests/train and tests/pytorch, to start no framework again."""
    common = {"rollout": {1: 1, 2: 3}, "batch_size": 2, "rate": 0.1}
    lockstep = {"strategy": "hybrid", "max_staleness": 0, "lr_scaling": {"base_batch": 12, "warmup_epochs": 2}}
    specs = {"rollout lockstep": spec_for(framework, dataset, **common | WHOLE | lockstep)}
    return specs | {f"rollout {name}": spec_for(framework, dataset, strategy=name, **common) for name in APART}


def assert_groups_roll_out(launches):
    launch, done = launches["rollout lockstep"], (0, 6 / 13, 12 / 13, 1, 1 + 6 / 9)
    spec = launch.record("task.json")["spec"] | {"rollout": {1: 1, 2: 3}, "batch_size": 6}
    assert_as_by_hand(launch, spec, rates=(0.1 * (1 - 0.5 * epochs / 2) for epochs in done))
    for name in APART:
        lines = launches[f"rollout {name}"].history()
        assert [(line["rollout"], sum(line["group_samples"])) for line in lines] == [(1, 13), (3, 9)]
        assert lines[1]["val_loss"] < lines[0]["val_loss"]


def flip_without_masks(sample, rng):
    return sample | {name: np.flip(sample[name], -2) for name in ("past", "next")}


def jitter(sample, rng):
    return sample | {"sun": sample["sun"] + rng.normal(0, 0.1, 2)}
