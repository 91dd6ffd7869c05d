"""Hybrid on the four-node test Slurm with slow links: groups by switch beside groups in the scheduler's order.

python -m benchmarks switches [--rate 100mbit] [--only CASE…]

It needs root and the cluster up, and slows the cluster's links while it runs. The switches hold {n1, n3} and
{n2, n4}. Bytes are those that the kernel has counted as acknowledged on the nodes' TCP connections.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import SLURM_CLUSTER, need_slurm, slow_links
from benchmarks.results import report
from benchmarks.strategies.common import MODELS, synthetic

SWITCH = {"10.77.0.11": 1, "10.77.0.13": 1, "10.77.0.12": 2, "10.77.0.14": 2}
HYBRID = {"strategy": "hybrid", "groups": 2}
CASES = {
    "by_switch": ("`hybrid`, groups by switch", "slurm", HYBRID),
    "in_order": ("`hybrid`, groups in the scheduler's order", "none", HYBRID),
    "sync": ("`sync`", "slurm", {}),
    "sync_bfloat16": ("`sync` with bfloat16 gradients", "slurm", {"gradient_compression": "bfloat16"}),
}
WIDTH, STEPS = 500, 20
# The chief counts between epochs, when the groups are at rest. It leaves a request, which this script answers.
COUNTING = """
import pathlib, time, keras
def count(name):
    pathlib.Path(name + ".wanted").touch()
    deadline = time.time() + 60
    while pathlib.Path(name + ".wanted").exists() and time.time() < deadline:
        time.sleep(0.05)
class Count(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            count("before")
    def on_test_begin(self, logs=None):
        self.tests = getattr(self, "tests", 0) + 1
        if self.tests == 2:
            count("after")
def callbacks():
    return [Count()]
"""


def cluster(*arguments):
    return subprocess.run([SLURM_CLUSTER, *arguments], check=True, capture_output=True, text=True, timeout=60).stdout


def sent_bytes():
    sent = {}
    for node in ("n1", "n2", "n3", "n4"):
        listing = cluster("exec", node, "ss", "-tinOH", "state", "established")
        for own, peer, count in re.findall(r"(10\.77\S+) +(10\.77\S+) .*bytes_acked:(\d+)", listing):
            sent[own, peer] = int(count)
    return sent


def run_case(folder, data, label, topology, keys):
    folder.mkdir()
    (folder / "count.py").write_text(COUNTING)
    (folder / "site.yaml").write_text(json.dumps({"extends": "slurm", "topology": {"source": topology}}))
    train = {"data": data, "model": f"{MODELS}:wide", "args": {"width": WIDTH}, "inputs": "x", "targets": "y"}
    train |= {"epochs": 2, "batch_size": 8, "xla": False, "callbacks": "count.py:callbacks", "checkpoint_every": "1h"}
    env = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMP_NUM_THREADS": "1"}
    step = {"train": train | keys, "env": env, "resources": {"nodes": 4, "walltime": "10m"}}
    (folder / "w.yaml").write_text(json.dumps({"steps": {"fit": step}}))
    command = [sys.executable, "-m", "hpcdl", "run", "w.yaml", "--site", "site.yaml", "--dir", "run"]
    with (folder / "log").open("w") as log:
        driver, counts = subprocess.Popen(command, cwd=folder, stdout=log), {}
    while driver.poll() is None:
        for wanted in folder.glob("*.wanted"):
            counts[wanted.stem] = sent_bytes()
            wanted.unlink()
        time.sleep(0.1)
    if driver.returncode:
        sys.exit((folder / "log").read_text())
    across = within = 0
    for (own, peer), count in counts["after"].items():
        ends, grown = (
            [address.rpartition(":")[0] for address in (own, peer)],
            count - counts["before"].get((own, peer), 0),
        )
        if ends[0] != ends[1] and all(end in SWITCH for end in ends):
            across += grown * (SWITCH[ends[0]] != SWITCH[ends[1]])
            within += grown * (SWITCH[ends[0]] == SWITCH[ends[1]])
    out = folder / "run/steps/fit/out"
    line, layout = (json.loads((out / name).read_text()) for name in ("results.json", "layout.json"))
    seconds = 8 / line["samples_per_second"]
    print(f"groups {layout['groups']}, servers {layout.get('servers')}")
    note = f"within: {within / STEPS / 1e6:.2f} MB; a group's step: {seconds * len(layout['groups']) * 1e3:.0f} ms"
    report(f"Between switches, per batch: {label}", across / STEPS / 1e6, "MB", note=note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    need_slurm()
    x = np.random.default_rng(0).normal(size=(round(STEPS * 8 / 0.98), 8)).astype("float32")
    with tempfile.TemporaryDirectory() as temporary:
        data = synthetic(Path(temporary, "data"), x=x, y=x[:, :1])
        with slow_links(options.rate):
            for name in options.only:
                run_case(Path(temporary, name), data, *CASES[name])


if __name__ == "__main__":
    main()
