"""Checks the PyTorch path on this machine's GPUs. It needs PyTorch, and no TensorFlow.

    make gpu-check [PYTHON=…]

It trains on synthetic data in each precision, with a parameter server and sharded, kills a rank and compares the
resumed training with an unbroken one, predicts, and times a step. With --cpu it does the same without a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks import torch_step
from benchmarks.machine import ROOT

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.05), nn.Linear(256, 1))
"""
TRAININGS = {
    "unbroken": {},
    "killed": {},
    "bfloat16": {"precision": "mixed_bfloat16"},
    "float16": {"precision": "mixed_float16", "accumulate": 2, "clip_norm": 1},
    "downpour": {"strategy": "downpour"},
    "sharded": {"shard": ["Linear"]},
    "sharded_killed": {"shard": ["Linear"]},
    "sharded_float16": {"shard": ["Linear"], "precision": "mixed_float16", "accumulate": 2, "clip_norm": 1},
}
UNBROKEN = {"killed": "unbroken", "sharded_killed": "sharded"}


def workflow(gpus):
    train = {"data": "$(steps.dataset.out)", "model": "model.py:build", "inputs": "x", "targets": "y", "loss": "mse"}
    train |= {"epochs": 3, "batch_size": 64, "checkpoint_every": 10}
    resources = {"resources": {"gpus": gpus} if gpus else {"nodes": 2}}
    fields = {name: {"source": name} for name in "xy"}
    steps = {"dataset": {"convert": {"files": "data.h5", "fields": fields, "split": {"train": 0.8, "val": 0.2}}}}
    steps |= {name: {"train": train | keys, **resources} for name, keys in TRAININGS.items()}
    predict = {"model": "$(steps.killed.out)", "data": "$(steps.dataset.out)", "split": "val"}
    return {"steps": steps | {"score": {"predict": predict, **resources}}}


def run(folder, step, **variables):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    command = [sys.executable, "-m", "hpcdl", "run", "check.yaml", step]
    if subprocess.run(command, cwd=folder, env=environment, timeout=900).returncode:
        sys.exit(f"FAILED: the step {step}")
    out = folder / "runs" / "check" / "steps" / step / "out"
    return out, json.loads((out / "results.json").read_text())


def check(what, holds):
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    return holds


def check_workflow(folder, gpus):
    import torch

    x = np.random.default_rng(0).standard_normal((4000, 16), "float32")
    with h5py.File(folder / "data.h5", "w") as file:
        file["x"], file["y"] = x, np.tanh(x[:, :1] + x[:, 1:2])
    (folder / "model.py").write_text(MODEL)
    (folder / "check.yaml").write_text(json.dumps(workflow(gpus)))
    outs, passed = {}, []
    for name in TRAININGS:
        (faults := folder / f"faults-{name}").mkdir()
        if name in UNBROKEN:
            (faults / "train.step").write_text("kill step=65 rank=0")
        outs[name], results = run(folder, name, HPCDL_FAULTS=str(faults))
        has_learned = results["val_loss"] < 0.1 and (results["device"] == "cpu") == (not gpus)
        passed.append(check(f"{name} has val_loss {results['val_loss']:.4f} on {results['device']}", has_learned))
    for name, other in UNBROKEN.items():
        killed, unbroken = (torch.load(outs[each] / "model.pt", weights_only=True) for each in (name, other))
        has_fired = (folder / f"faults-{name}" / "train.step.fired").exists()
        is_same = has_fired and all(killed[key].equal(unbroken[key]) for key in unbroken)
        passed.append(check(f"{name} has the weights of the unbroken training", is_same))
    if gpus == 1:
        print("not checked: shard, which does nothing on one GPU")
    else:
        parts = list((outs["sharded"] / "checkpoints").glob("*.00001.bin"))
        passed.append(check("the second rank of sharded has written its part of the checkpoints", bool(parts)))
    trained = json.loads((outs["killed"] / "results.json").read_text())["val_loss"]
    predicted = run(folder, "score")[1]["errors"]["y"]["rmse"] ** 2
    passed.append(
        check(f"the prediction's squared error, {predicted:.4f}, is val_loss", np.isclose(predicted, trained, 1e-3))
    )
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    try:
        import torch
    except ModuleNotFoundError:
        sys.exit(f"{sys.executable} has no PyTorch; name one that has with make gpu-check PYTHON=…")
    gpus = 0 if options.cpu else torch.cuda.device_count() or torch.xpu.device_count()
    if not (gpus or options.cpu):
        sys.exit(f"PyTorch {torch.__version__} finds no GPU")
    with tempfile.TemporaryDirectory() as folder:
        has_passed = check_workflow(Path(folder), gpus)
    torch_step.main(["--gpu", "--steps", "10" if gpus else "1"])
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
