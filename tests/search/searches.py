"""A tiny search on synthetic data."""

import json

import h5py
import numpy as np

WORKFLOW = """
params: {trials: 8, nodes: 1, epochs: 6}
steps:
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x}, y: {source: y}, far: {source: far}}
      split: {train: 0.75, val: 0.25}
  tune:
    search:
      train:
        data: $(steps.dataset.out)
        model: model.py:build
        args: {width: 4}
        inputs: x
        targets: y
        epochs: $(params.epochs)
        batch_size: 16
        checkpoint_every: 3
        xla: false
      space:
        args.rate: {log: [1e-3, 1e-1]}
      trials: $(params.trials)
    resources: {nodes: $(params.nodes)}
"""

# It notes every build, and leaves behind what would change the next trial in the same process.
MODEL = """
import ctypes, os
from parts import counter
from tests.numpy_framework import Network, Sgd

def build(shapes, width, rate=0.05, fate="ok"):
    with open("builds", "a") as file:
        print(os.getpid(), os.environ["HPCDL_DATA"], rate, file=file)
    counter.builds += 1
    rate *= counter.builds * float(os.environ.get("LEFT_BEHIND", 1))
    os.environ["LEFT_BEHIND"] = "2"
    if fate == "greedy":
        bytearray(2**60)
    if fate == "segfault":
        ctypes.string_at(0)
    if fate == "leak":
        os.kept = b"x" * 400_000_000
    return Network([*shapes["x"], width, 1], Sgd(1e20 if fate == "diverge" else rate))
"""


def write_search(project, space=None, *options):
    """For the NumPy learner. With a `space`, the search is its whole grid."""
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    with h5py.File(project.folder / "data.h5", "w") as file:
        file["x"], file["y"], file["far"] = x, x[:, :1] - x[:, 1:2], x[:, :1] + 5
    project.write("model.py", MODEL)
    project.write("parts/counter.py", "builds = 0")
    project.workflow(WORKFLOW)
    if space:
        project.edit("args.rate: {log: [1e-3, 1e-1]}", space)
        project.edit("trials: $(params.trials)", "\n      ".join(["sampler: grid", *options]))


def trials_in(out):
    return [json.loads(line) for line in (out / "trials.jsonl").read_text().splitlines()]


def trials_so_far(project):
    (out,) = project.dir.glob("steps/tune/versions/*/out")
    return trials_in(out)


def workers(project):
    """For each model that was built, the process that did it, counted from 0."""
    pids = [line.split()[0] for line in project.lines("builds")]
    return [list(dict.fromkeys(pids)).index(pid) for pid in pids]
