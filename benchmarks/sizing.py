"""A `scale` step on one to three nodes of the test Slurm with slow links, beside real trainings on four.

python -m benchmarks sizing [--rate 100mbit] [--only MODEL…]

It needs root and the cluster up, and slows the cluster's links while it runs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import hpcdl
from benchmarks.machine import need_slurm, slow_links
from benchmarks.results import at_most, figure, report
from benchmarks.strategies.common import synthetic

MODELS = {"wide": "Bound by communication", "Waiting": "Waiting for each sample"}
SAMPLES, BATCH, NODES = 2048, 16, 4
ENV = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMP_NUM_THREADS": "1"}


def run_step(folder, name, step):
    (folder / f"{name}.yaml").write_text(json.dumps({"steps": {name: step | {"env": ENV}}}))
    status = hpcdl.run(folder / f"{name}.yaml", "slurm", folder / name)
    if status["state"] != "done":
        sys.exit(status["steps"][name]["message"])
    return json.loads((folder / name / "steps" / name / "out/results.json").read_text())


def compare(folder, data, model):
    folder.mkdir()
    train = {"data": data, "model": f"{Path(__file__).resolve().with_name('sizing_models.py')}:{model}"}
    train |= {"inputs": "x", "targets": "y", "loss": "mse", "optimizer": {"name": "SGD", "lr": 0.01}, "epochs": 2}
    scale = {"train": train | {"batch_size": BATCH}, "nodes": [1, 2, 3], "up_to": NODES}
    results = run_step(folder, "size", {"scale": scale})
    print(json.dumps({key: results.get(key) for key in ("measured", "fit", "noise_scale", "warnings")}))
    for strategy, rows in results["predictions"].items():
        row = rows[-1]
        keys = {"strategy": strategy, "batch_size": row["batch_size"], "groups": row.get("groups", 1)}
        last_epoch = run_step(folder, strategy, {"train": train | keys, "resources": {"nodes": row["nodes"]}})
        seconds = keys["batch_size"] * keys["groups"] / last_epoch["samples_per_second"]
        value, low, high = (figure(1e3 * row[f"step_seconds{end}"]) for end in ("", "_low", "_high"))
        report(
            f"{MODELS[model]}, `{strategy}`: error of the step on four nodes",
            100 * abs(row["step_seconds"] / seconds - 1),
            "%",
            at_most(15),
            f"predicted: {value} ms, {low} to {high}; trained: {figure(1e3 * seconds)}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    need_slurm()
    x, noise = np.random.default_rng(0).normal(size=(2, SAMPLES, 8)).astype("float32")
    with tempfile.TemporaryDirectory() as temporary, slow_links(options.rate):
        data = synthetic(Path(temporary, "data"), validated=False, x=x, y=x[:, :1] + noise[:, :1])
        for model in options.only:
            compare(Path(temporary, model), data, model)


if __name__ == "__main__":
    main()
