"""Gets a rank from a spec to its first step: data, model, trial runs and the compiled step."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from hpcdl.data.collate import with_added_shapes
from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, flop, kernel_timing, losses, precision, probes, scaling, step_timing
from hpcdl.frameworks.keras.backend import Mode
from hpcdl.frameworks.keras.internals import access, guard
from hpcdl.frameworks.keras.model import build_model, check_trainable, load_init
from hpcdl.frameworks.keras.replica import Batch, Replica
from hpcdl.frameworks.keras.state import TrainingState
from hpcdl.frameworks.keras.wiring import Wiring, padded, wire
from hpcdl.train.epochs import Epochs
from hpcdl.train.inputs import TrainingData, first_samples, first_steps, pick
from hpcdl.train.learner import Setup
from hpcdl.train.mpi_group import MpiGroup


def example_share(wiring: Wiring, samples: Share, epochs: Epochs, group: MpiGroup) -> Batch:
    """The samples, repeated to the size of this rank's share of the first batch."""
    rows = max(1, len(range(group.rank, epochs.phase(0).size, group.size)))
    return wiring.batch(pick(samples, [row % samples.total for row in range(rows)]))


@dataclass(frozen=True)
class Prepared:
    """All that a learner needs to take its first step."""

    data: TrainingData
    wiring: Wiring
    replica: Replica
    state: TrainingState
    warnings: list[str]
    flop: float | None = None
    """The floating-point operations to train on one sample."""
    cuts: list[int] | None = None
    """Where the later stages of a pipeline begin."""


def prepare(setup: Setup, group: MpiGroup) -> Prepared:
    spec, data = setup.spec, TrainingData.open(setup.spec, group)
    dataset, longest = data.dataset, padded(first_samples(data.trial, group))
    samples = first_steps(longest, 1)
    xla = (setup.choices or {}).get("xla") if spec.xla == "auto" else spec.xla  # None has it chosen by timing

    guard.check_training(spec)
    started = time.monotonic()
    model = build_model(spec, dataset.shapes)
    check_trainable(model, spec.model, group.job_size * spec.accumulate)
    wiring = wire(model, spec, samples).with_data(data.masks, data.rollout, dataset.ragged)
    precision.check_policy(model, spec)
    if not model.trainable_weights:
        raise HpcdlError(f"{spec.model}: the model has no trainable weights")
    if spec.init:
        load_init(model, spec.init, group, nullcontext())
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    scaling.tune(model.optimizer, spec, data.samples, setup.groups)
    if not group.chief:
        backend.seed_native_ops(spec.seed + group.job_rank)

    epochs = Epochs(spec, data.samples)

    def example_of(steps: int) -> Batch:
        return example_share(wiring, first_steps(longest, steps), epochs, group)

    example, trial = example_of(spec.rollouts[1]), wiring.batch(first_steps(longest, 2))
    replica = Replica(model, _mode(model, xla), group.sum, spec.accumulate, wiring.advance)
    eager = Replica(model, "eager", lambda own: own, advance=wiring.advance)
    with probes.restoring([*model.variables, *model.optimizer.variables]), access.watching(reads=True) as used:
        with flop.counting(model) as count:
            eager.trace_evaluation(trial)
        if data.rollout and losses.logit_outputs(model):
            raise HpcdlError("rollout: the loss has from_logits=True, and logits cannot go back into the inputs")
        if data.validation:
            replica.trace_evaluation(example_of(spec.validation_steps))
        replica.trace_training(example)
    state = TrainingState(model, used.values(), group)
    state.start()

    probes.check_masks(eager, wiring, samples, state)
    warnings = list(data.warnings)
    if group.chief and data.is_ragged:
        warnings += probes.check_padding(eager, wiring, samples, with_added_shapes(dataset.shapes, "pad"), state)
    if group.chief and group.job_size * spec.accumulate > 1:
        warnings += probes.check_splitting(eager, trial, state, between_ranks=group.job_size > 1)
    if xla is None and replica.mode == "graph":
        steps = epochs.steps_before(spec.epochs)
        with probes.restoring(state.everything()):
            timed = step_timing.faster_of(replica, example, steps, group.all_gather)
        work = kernel_timing.Workload(spec, dict(dataset.shapes), samples, example_of(1), data.samples, steps)
        kernel_timing.choose(setup, work, timed, state, time.monotonic() - started)
        replica = timed.replica
    per_sample = None if data.is_ragged else count.per_trained_sample(samples.total * trial.steps)
    return Prepared(data, wiring, replica, state, warnings, per_sample)


def _mode(model: Any, xla: bool | None) -> Mode:
    if model.run_eagerly:
        if xla:
            raise HpcdlError("xla: true cannot be combined with a model that was compiled with run_eagerly=True")
        return "eager"
    if xla:
        backend.start_xla()
    return "xla" if xla else "graph"
