"""Injects a seeded schedule of faults into running trainings, and compares their results with unbroken ones.

    python -m benchmarks chaos_local|chaos_slurm [--framework NAME] [--arena NAME] [--faults N] [--only KIND...]

The arenas on Slurm need `../shared/slurm-cluster up`.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.machine import need_slurm
from benchmarks.recovery.mishaps import Mishaps, command
from benchmarks.recovery.trainings import KEYS_OF, MODEL_OF, STEPS_PER_EPOCH, Training, wait_for
from benchmarks.results import report_text
from tests.training import ON_NUMPY

OF_PROCESSES = ("kill_rank", "freeze_rank", "kill_supervisor", "freeze_supervisor", "kill_driver", "freeze_driver")
OF_AGENTS = ("kill_agent", "freeze_agent")
OF_FILES = ("kill_while_saving", "tear_checkpoint", "damage_staged_shard", "fill_disk")
OF_SERVERS = ("kill_server", "freeze_server")
OF_SLURM = ("kill_node", "kill_batch_host", "requeue", "cut_walltime", "fail_scheduler_commands")
LOCAL = {"extends": "local", "heartbeat_timeout": "20s"}
SLURM = {
    "extends": "slurm",
    "storage": {"nvme": {"scope": "node", "path": "/mnt/nvme"}},
    "poll_interval": "0.5s",
    "file_grace": "3s",
    "heartbeat_timeout": "30s",
}
HYBRID_OF_3 = {"strategy": "hybrid", "groups": 3, "servers": 1}
STEPS_PER_FAULT = 400


@dataclass
class Arena:
    faults: int
    site: dict
    resources: dict
    kinds: tuple
    train: dict = field(default_factory=dict)
    tolerance: float | None = 0
    """For weights and losses. None for a strategy whose result depends on timing."""


ARENAS = {
    "sync": Arena(58, LOCAL, {"nodes": 2}, (*OF_PROCESSES, *OF_AGENTS, *OF_FILES, "warn_of_walltime")),
    "hybrid": Arena(
        22,
        LOCAL,
        {"nodes": 2},
        (*OF_SERVERS, *OF_PROCESSES, *OF_AGENTS),
        {"strategy": "hybrid", "groups": 2},
        tolerance=None,
    ),
    "slurm": Arena(
        14, SLURM, {"nodes": 2, "spare_nodes": 1}, (*OF_SLURM, *OF_PROCESSES, *OF_AGENTS, "damage_staged_shard")
    ),
    "shrinking": Arena(3, SLURM, {"nodes": 4, "min_nodes": 2}, ("kill_node", "kill_rank"), tolerance=1e-5),
    "hybrid_on_slurm": Arena(3, SLURM, {"nodes": 3, "spare_nodes": 1}, ("kill_node", "kill_server"), HYBRID_OF_3, None),
}


def schedule(kinds, count, rng):
    """Every kind comes once before any comes again."""
    rounds = [rng.sample(kinds, len(kinds)) for _ in range(-(-count // len(kinds)))]
    return [kind for one in rounds for kind in one][:count]


def make_scheduler_breakable(training):
    folder = training.folder
    (folder / "bin").mkdir()
    for name in ("sbatch", "squeue", "scancel"):
        (folder / "bin" / name).write_text(
            f"#!/bin/sh\nif [ -e '{folder}/broken' ]; then\n  touch '{folder}/failed-commands'\n"
            f"  echo '{name}: error: Socket timed out on send/recv operation' >&2\n  exit 1\nfi\n"
            f'exec {shutil.which(name)} "$@"\n'
        )
        (folder / "bin" / name).chmod(0o755)
    training.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


def await_checkpoints(training):
    """Two more in one job, so that the last fault is got over and there is one to fall back on."""
    seen = {}

    def has_saved_twice():
        status = training.status()
        assert status["state"] not in ("done", "failed", "cancelled"), f"the run is {status['state']}: {status}"
        attempts = status["steps"]["fit"]["attempts"]
        saved = training.progress().get("saved")
        launch = (len(attempts), sum(attempt["restarts"] for attempt in attempts))
        return saved is not None and saved >= seen.setdefault(launch, saved) + 2 and training.progress().get("done")

    wait_for(has_saved_twice, "two checkpoints")


def finish(training, arena):
    wait_for(lambda: training.status()["state"] in ("done", "failed", "cancelled"), "the run to end", 1500)
    assert training.status()["state"] == "done", training.status()
    wait_for(lambda: not training.processes(), "its processes to end", 90)
    if arena.site is SLURM:
        wait_for(lambda: str(training.folder) not in command("squeue", "-h", "-o", "%Z"), "its jobs to end", 90)


def compare(training, unbroken, tolerance):
    """The largest difference of a weight or loss; without a tolerance, the relative one of the last `val_loss`."""
    losses, expected = ([[line["loss"], line["val_loss"]] for line in one.metrics()] for one in (training, unbroken))
    assert len(losses) == len(expected), "epochs are missing or doubled"
    if tolerance is None:
        assert losses[-1][1] < 1.5 * expected[-1][1], (losses[-1], expected[-1])
        return abs(losses[-1][1] / expected[-1][1] - 1)
    weights, wanted = training.weights(), unbroken.weights()
    assert wanted and weights.keys() == wanted.keys()
    gap = max(np.abs(np.subtract(losses, expected)).max(), *(np.abs(weights[k] - wanted[k]).max() for k in wanted))
    assert gap <= tolerance, f"weights or losses differ by {gap}"
    return gap


def verdict(gap, tolerance):
    if tolerance is None:
        return f"`val_loss` within {100 * gap:.2g}%"
    return f"within {gap:.2g}" if gap else "equal bit for bit"


@contextlib.contextmanager
def new_training(arena, folder, faults, framework):
    """Long enough for so many faults."""
    steps = faults * (STEPS_PER_FAULT if arena.site is SLURM or arena.train else STEPS_PER_FAULT // 2)
    train = {"epochs": -(-steps // STEPS_PER_EPOCH), "augment": "model.py:dawdle", "checkpoint_every": "0.5s"}
    training = Training(
        folder, arena.site, train | arena.train, arena.resources, MODEL_OF[framework], KEYS_OF[framework]
    )
    training.environ |= ON_NUMPY if framework == "numpy" else {}
    training.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # so that arenas can share a small machine
    try:
        yield training
    finally:
        training.end()


def play(name, kinds, rng, training, unbroken):
    arena = ARENAS[name]
    if arena.site is SLURM:
        make_scheduler_breakable(training)
    (training.folder / "slow").touch()
    training.start_driver()
    mishaps = Mishaps(training, rng)
    for kind in kinds:
        started = time.monotonic()
        await_checkpoints(training)
        time.sleep(rng.uniform(0, 0.5))
        getattr(mishaps, kind)()
        print(f"  {name}: {kind} ({time.monotonic() - started:.0f} s)", flush=True)
    (training.folder / "slow").unlink()
    wait_for(lambda: training.status()["state"] in ("done", "failed"), "the run to end", 1500)
    mishaps.release_driver()
    finish(training, arena)
    attempts = training.attempts()
    restarts = sum(attempt["restarts"] for attempt in attempts)
    gap = compare(training, unbroken, arena.tolerance)
    setbacks = f"{restarts} restarts in place, {len(attempts)} jobs"
    print(f"{name}: {len(kinds)} faults, {setbacks}; {verdict(gap, arena.tolerance)}", flush=True)
    return gap


def summarize(framework, name, faults, gaps):
    tolerance = ARENAS[name].tolerance
    aim = "finishes" if tolerance is None else f"≤ {tolerance:g}" if tolerance else "bit for bit"
    runs = "1 run" if len(gaps) == 1 else f"{len(gaps)} runs"
    what = f"`{name}`, {framework}: {faults} fault{'s' * (faults != 1)} in {runs}, against an unbroken one"
    report_text(what, verdict(max(gaps), tolerance), aim)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arenas", nargs="*", default=list(ARENAS), metavar="ARENA", help=", ".join(ARENAS))
    parser.add_argument("--arena", choices=ARENAS, help="this one alone")
    parser.add_argument("--framework", choices=MODEL_OF, help="by default, keras and then torch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, help="in all, shared out over the arenas")
    parser.add_argument("--per-run", type=int, default=12, help="the most faults that one run meets")
    parser.add_argument("--only", nargs="+", help="kinds of fault, in place of the arena's")
    arguments = parser.parse_args()
    names = [arguments.arena] if arguments.arena else arguments.arenas
    if any(ARENAS[name].site is SLURM for name in names):
        need_slurm()
    total, counts = sum(ARENAS[name].faults for name in names), collections.Counter()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"seed {arguments.seed}; the runs stay in {folder} if one fails", flush=True)
    for framework, name in itertools.product(
        [arguments.framework] if arguments.framework else ["keras", "torch"], names
    ):
        arena, rng = ARENAS[name], random.Random(f"{arguments.seed} {name}")
        count = max(1, round((arguments.faults or total) * arena.faults / total))
        kinds = schedule(arguments.only or arena.kinds, count, rng)
        per_run, gaps = min(count, arguments.per_run), []
        with new_training(arena, folder / f"{framework}-{name}-unbroken", per_run, framework) as unbroken:
            unbroken.start_driver()
            finish(unbroken, arena)
        for start in range(0, len(kinds), per_run):
            with new_training(arena, folder / f"{framework}-{name}-{start}", per_run, framework) as training:
                gaps.append(play(name, kinds[start : start + per_run], rng, training, unbroken))
        summarize(framework, name, count, gaps)
        counts.update(kinds)
    print(f"{counts.total()} faults, all survived:", ", ".join(f"{kind} {n}" for kind, n in sorted(counts.items())))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
