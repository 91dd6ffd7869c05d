"""Chooses whether to use oneDNN, by timing a step with the other setting in a child process of the chief."""

import json
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hpcdl.data.feed import Share
from hpcdl.frameworks.keras import backend, kernels, probes, scaling, step_timing
from hpcdl.frameworks.keras.internals import runtime
from hpcdl.frameworks.keras.model import build_model
from hpcdl.frameworks.keras.replica import Batch, Replica
from hpcdl.frameworks.keras.state import TrainingState
from hpcdl.frameworks.keras.wiring import wire
from hpcdl.spec.train import TrainSpec
from hpcdl.train.learner import Setup

log = logging.getLogger(__name__)

_LEAST_SECONDS, _LEAST_STEPS = 100.0, 50
"""A shorter training is not timed: it might not win back two more imports of TensorFlow, and the timed steps."""
_TIME_TO_LOAD = 120.0
_SLOWER = 5
# The child has the launcher's variables, with which it would take its parent's place among the ranks.
_CHILD = f"import mpi4py; mpi4py.rc.initialize = False; from {__name__} import time_in_child; time_in_child()"


@dataclass(frozen=True)
class Workload:
    """What the child needs to make the chief's step without its data or its group."""

    spec: TrainSpec
    shapes: dict[str, tuple[int, ...]]
    samples: Share
    example: Batch
    """A batch of a single step, also in a training with rollouts."""
    epoch_samples: dict[int, int]
    steps: int


def choose(setup: Setup, work: Workload, timed: step_timing.Timed, state: TrainingState, preparing: float) -> None:
    """Raises NeedsNewProcesses on all ranks of the chief's group if the other kernels are clearly faster.

    `preparing` are the seconds that this process took from its model's function to here.
    """
    steps = work.steps / setup.groups
    is_long = steps >= _LEAST_STEPS and steps * timed.seconds >= _LEAST_SECONDS
    if backend.ON_GPU or kernels.SET_BY_USER or not setup.task.can_relaunch or not is_long:
        return
    changes = False
    if setup.group.chief:
        with probes.restoring(state.everything()):
            changes = _other_is_faster(setup, work, timed.replica, _TIME_TO_LOAD + _SLOWER * preparing)
    if setup.group.broadcast(changes):
        raise kernels.relaunch(not runtime.uses_onednn())


def _other_is_faster(setup: Setup, work: Workload, replica: Replica, deadline: float) -> bool:
    own = runtime.uses_onednn()
    # First, so that a child that takes the node's memory does not do it again in every launch.
    kernels.record(setup.task, {"xla": replica.mode == "xla", "onednn": own})
    if psutil.virtual_memory().available < psutil.Process().memory_info().rss:
        log.info("there is no memory for a second model, so %s is not timed", kernels.SETTING)
        return False
    # Again, and on both sides of the child's time: it has the memory's bandwidth to itself, where the ranks shared it.
    before = step_timing.seconds_per_step(replica, work.example)
    other = _ask_child(work, not own, deadline)
    if not other or other["onednn"] == own:  # not every build of TensorFlow has both
        return False
    seconds = {own: min(before, step_timing.seconds_per_step(replica, work.example)), not own: other.pop("seconds")}
    log.info("a step takes %.1f ms without oneDNN and %.1f ms with it", seconds[False] * 1e3, seconds[True] * 1e3)
    if seconds[not own] >= step_timing.FASTER_BELOW * seconds[own]:
        return False
    kernels.record(setup.task, other)
    log.info("the ranks start again, to load TensorFlow %s oneDNN", "without" if own else "with")
    return True


def _ask_child(work: Workload, onednn: bool, deadline: float) -> dict[str, Any] | None:
    environ = {**os.environ, kernels.SETTING: str(int(onednn))}
    with tempfile.NamedTemporaryFile() as answer:
        argv = [sys.executable, "-P", "-c", _CHILD, answer.name, str(math.ceil(deadline))]
        try:
            done = subprocess.run(argv, input=pickle.dumps(work), env=environ, capture_output=True, timeout=deadline)
        except subprocess.TimeoutExpired:
            cause = f"it did not end in {deadline:.0f} s"
        except OSError as error:
            cause = str(error)
        else:
            if text := Path(answer.name).read_text():
                return json.loads(text)
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"it ended with code {done.returncode}: {last}"
    log.info("a step with %s=%d could not be timed, as %s", kernels.SETTING, onednn, cause)
    return None


def time_in_child() -> None:
    """The child's program: it times the `Workload` on its stdin, and writes the answer to the file in its arguments."""
    signal.alarm(int(sys.argv[2]))  # in case the parent is killed
    work: Workload = pickle.load(sys.stdin.buffer)
    model = build_model(work.spec, work.shapes)
    wiring = wire(model, work.spec, work.samples)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    scaling.tune(model.optimizer, work.spec, work.epoch_samples)
    Replica(model, "eager", lambda own: own).trace_evaluation(wiring.batch(work.samples))
    plain = Replica(model, "graph", lambda own: own, work.spec.accumulate)
    plain.trace_training(work.example)
    replica, seconds = step_timing.faster_of(plain, work.example, work.steps, lambda own: [own])
    answer = {"xla": replica.mode == "xla", "onednn": runtime.uses_onednn(), "seconds": seconds}
    Path(sys.argv[1]).write_text(json.dumps(answer))
    os._exit(0)  # the interpreter would take seconds to unload TensorFlow
