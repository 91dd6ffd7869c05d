"""Kills a rank of a two-rank training every minute, and measures what that costs.

    python -m benchmarks useful_time [--frameworks keras torch] [--strategies sync hybrid] [--minutes N]

Each step waits 0.1 s, as for a device, so that the pace is steady. The trainings run side by side, and are killed in
turn, so each restart has both cores.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.recovery.trainings import KEYS_OF, Training, wait_for
from benchmarks.results import at_least, at_most, figure, report, report_ratio

MODELS = {
    "keras": """
import time
import keras
import tensorflow as tf

def wait_as_for_a_device(x):
    with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.1) or 0, [], tf.int64)]):
        return tf.identity(x)

def build(shapes):
    layers = [keras.layers.Dense(width, "tanh") for width in (128, 128, 1)]
    pause = keras.layers.Lambda(wait_as_for_a_device, shapes["x"])
    model = keras.Sequential([keras.Input(shapes["x"]), pause, *layers])
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return model
""",
    "torch": """
import time
from torch import nn

def build(shapes):
    model = nn.Sequential(nn.Linear(6, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
    model.register_forward_pre_hook(lambda *_: time.sleep(0.1))
    return model
""",
}
PERIOD = 60
AIMS = {"sync": 92, "hybrid": 96}
CALM = (25, 58)
"""Seconds after a kill, between which the undisturbed pace is taken."""


def start(framework, strategy, folder):
    keys = {"epochs": 100_000, "batch_size": 8, "strategy": strategy, **({"groups": 2} if strategy == "hybrid" else {})}
    training = Training(folder, {"extends": "local"}, keys, {"nodes": 2}, MODELS[framework], KEYS_OF[framework])
    training.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    training.start_driver("--detach")
    return training


def measure(training, first_kill, minutes):
    rng, kills, curve = random.Random(0), [], {}
    progress, events = (training.attempt_folder() / name for name in ("progress.json", "events.jsonl"))
    time.sleep(max(0.0, first_kill - time.time()))
    for _ in range(minutes):
        rng.choice(training.ranks()).kill()
        kills.append(time.time())
        while time.time() < kills[0] + len(kills) * PERIOD:
            record = json.loads(progress.read_text())
            curve.setdefault(record["done"], record["time"])
            time.sleep(0.1)
    (attempt,) = training.attempts()
    assert attempt["restarts"] == minutes, attempt
    return kills, curve, [json.loads(line) for line in events.read_text().splitlines()]


def summarize(framework, strategy, kills, curve, events):
    """`curve` holds when each step count was first seen, so steps that are done again count once."""
    steps, times = np.array(sorted((done, at) for done, at in curve.items() if at > kills[0] - 2 and done)).T
    times = np.maximum.accumulate(times)
    calm = sum(np.diff(np.interp(np.add(CALM, kill), times, steps))[0] for kill in kills)
    pace = calm / (len(kills) * (CALM[1] - CALM[0]))
    start = next(iter(curve))
    useful = (steps[-1] - start) / pace / (times[-1] - curve[start])
    name = {"keras": "Keras", "torch": "PyTorch"}[framework]
    what = f"Useful time with a kill every minute, {name}, `{strategy}`"
    report(what, 100 * useful, "%", at_least(AIMS[strategy]), f"{len(kills)} kills")
    starts, works = ([event["time"] for event in events if event["event"] == name] for name in ("starting", "working"))
    if strategy == "sync":
        gaps = [next(at for at in works if at > start) - kill for kill, start in zip(kills, starts[1:], strict=True)]
        pair = statistics.median(gaps), works[0] - starts[0]
        what = "… from a kill to the next step, over a cold start"
        report_ratio(what, pair, "s", at_most(0.333), f"at worst {figure(max(gaps))} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frameworks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--strategies", nargs="+", choices=AIMS, default=list(AIMS))
    parser.add_argument("--minutes", type=int, default=10)
    options = parser.parse_args()
    cases, trainings = list(itertools.product(options.frameworks, options.strategies)), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(cases)) as threads:
        try:
            for case in cases:  # one after another, so that each cold start has both cores
                trainings.append(start(*case, Path(scratch, "-".join(case))))
                wait_for(lambda: len(trainings[-1].ranks(standby=True)) == 2, "the standbys")
                time.sleep(8)
            firsts = [time.time() + number * PERIOD / len(cases) for number in range(len(cases))]
            runs = list(threads.map(measure, trainings, firsts, [options.minutes] * len(cases)))
        finally:
            for training in trainings:
                training.end()
    for case, run in zip(cases, runs, strict=True):
        summarize(*case, *run)


if __name__ == "__main__":
    main()
