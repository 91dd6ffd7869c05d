"""Gets a rank from a spec to its first step when the model is cut: it never holds more than its own stage."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, flop, optimizers, precision, probes, scaling
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.internals import access, layers, meta_variables, updates
from hpcdl.frameworks.keras.model import load_init
from hpcdl.frameworks.keras.pipeline import cuts
from hpcdl.frameworks.keras.pipeline.building import MetaModel, build_meta
from hpcdl.frameworks.keras.pipeline.ends import PipelineEnds, UncutModel
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.pipeline.remote import RemoteVariables
from hpcdl.frameworks.keras.pipeline.segment import Crossing, Segment
from hpcdl.frameworks.keras.pipeline.stage import Stage
from hpcdl.frameworks.keras.pipeline.state import PipelineState
from hpcdl.frameworks.keras.prepare import Prepared, example_share
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.frameworks.keras.wiring import Wiring
from hpcdl.spec.train import GRADIENT_STRATEGIES, TrainSpec
from hpcdl.store.atomic import create_record, read_record, write_record
from hpcdl.train.epochs import Epochs
from hpcdl.train.inputs import TrainingData, first_samples
from hpcdl.train.learner import Setup
from hpcdl.train.mpi_group import MpiGroup
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_MICROBATCHES_PER_STAGE = 4
"""The default number of micro-batches for each stage, with which a stage idles less than a fifth of the time."""
_FEWEST_TO_NORMALIZE = 4


@dataclass(frozen=True)
class Microbatches:
    """How a share is cut into micro-batches."""

    most: int
    rows: int
    """The rows of a whole micro-batch. A short last batch makes fewer of them, and not smaller ones."""

    @classmethod
    def of(cls, spec: TrainSpec, share: int) -> "Microbatches":
        most = (spec.microbatches or _MICROBATCHES_PER_STAGE * spec.stages) * spec.accumulate
        return cls(most, max(1, share // most))

    def split(self, batch: Batch) -> list[Batch]:
        return batch.pieces(min(self.most, -(-batch.rows // self.rows)))


def prepare(setup: Setup, group: MpiGroup) -> Prepared:
    spec, task, mesh = setup.spec, setup.task, Mesh(group, setup.spec.stages)
    peers = mesh.peers
    data = TrainingData.open(spec, peers, reads=mesh.first)
    dataset = data.dataset
    samples: Share = mesh.chain.broadcast(first_samples(data.trial, peers) if mesh.first else None)

    built = build_meta(spec, dataset.shapes, samples)
    model, graph, wiring = built.model, built.graph, built.wiring.with_data(data.masks)
    _check(built, spec)
    scaling.tune(model.optimizer, spec, data.samples, setup.groups)
    if not group.chief:
        backend.seed_native_ops(spec.seed + group.job_rank)
    example = example_share(wiring, samples, Epochs(spec, data.samples), peers)
    microbatches = Microbatches.of(spec, example.rows)

    def balance() -> list[int]:
        pieces = microbatches.split(example)
        return cuts.balanced(graph, pieces[0].data[0], spec.stages, len(pieces), group.node_of_rank.count(0))

    places = _choose_cuts(built, spec, group, task, (setup.choices or {}).get("cuts"), balance)
    remote, ends = RemoteVariables(mesh), PipelineEnds(graph, wiring)
    owners = np.searchsorted(places, [graph.span(weight)[0] for weight in graph.weights], side="right")
    remote.distribute([*map(backend.storage, graph.weights)], owners.tolist())
    if spec.init:
        load_init(model, spec.init, group, remote.whole())

    uncut, trial = UncutModel(graph, ends), wiring.batch(samples)
    outside, count = _try_whole(uncut, ends, trial, mesh, remote)
    if spec.xla is True:
        backend.start_xla()
    start, stop = [0, *places, len(graph.calls)][mesh.stage : mesh.stage + 2]
    stage = Stage(Segment(graph, start, stop), ends, mesh, "xla" if spec.xla is True else "graph", microbatches.split)
    global_seed = backend.storage(layers.global_seed())
    with access.watching(reads=True) as used:
        if data.validation:
            stage.trace_evaluation(example)
        stage.trace_training(example)
    state = _pipeline_state(stage, mesh, remote, outside, [*used.values()], global_seed)

    warnings: list[str] = []
    with probes.restoring(state.everything()), state.whole():
        if group.chief:
            probes.check_masks(uncut, wiring, samples, state)
            warnings = _warnings(uncut, trial, state, microbatches)
    state.start()
    own_wiring, per_sample = wiring if mesh.first else Wiring(None), count.per_trained_sample(samples.total)
    return Prepared(data, own_wiring, stage, state, warnings, per_sample, places)


def _check(built: MetaModel, spec: TrainSpec) -> None:
    model = built.model
    precision.check_policy(model, spec)
    if model.run_eagerly:
        raise HpcdlError("partitions cannot be combined with a model that was compiled with run_eagerly=True")
    if updates.is_several(model.optimizer):
        raise HpcdlError("partitions cannot be combined with a MultiOptimizer")
    if spec.strategy in GRADIENT_STRATEGIES and optimizers.divisibility(model.optimizer) == "model":
        raise HpcdlError(
            f"with partitions, each server of {spec.strategy} has a part of one stage, but this "
            f"{type(model.optimizer).__name__} needs all weights at once, as global_clipnorm, use_ema and loss scaling "
            "do. Use the strategy sync, local_sgd or easgd"
        )
    if spec.init and built.optimizer_copied_weights:
        raise HpcdlError(f"partitions and init cannot be combined with {type(model.optimizer).__name__}")
    cuts.check_room(built.graph, spec.stages)


def _choose_cuts(
    built: MetaModel,
    spec: TrainSpec,
    group: MpiGroup,
    task: Task,
    saved: list[int] | None,
    balance: Callable[[], list[int]],
) -> list[int]:
    graph = built.graph
    places = cuts.named(graph, spec.partitions) if isinstance(spec.partitions, list) else None
    if not places and saved and cuts.still_fit(graph, saved, spec.stages):
        places = saved
    if group.leads and task.cluster:
        # Timings differ, but the servers know one cut: that of the first group to be ready.
        record = task.cluster / "cuts.json"
        if not record.exists():
            create_record(record, {"cuts": places or balance()}, durable=False)
        places = (read_record(record) or {})["cuts"]
    chosen: list[int] = group.broadcast((places or balance()) if group.leads else None)
    if group.chief:
        described, layout = cuts.describe(graph, chosen), task.out / "layout.json"
        write_record(layout, (read_record(layout) or {}) | described)
        log.info("the stages after the first begin at %s", ", ".join(described["partitions"]))
    return chosen


def _try_whole(
    uncut: UncutModel, ends: PipelineEnds, trial: Batch, mesh: Mesh, remote: RemoteVariables
) -> tuple[list[Variable], flop.FlopCount]:
    """Builds the losses and metrics on every rank, and finds the variables that they and the learning rate read."""
    model = uncut.model
    held = [v for v in map(backend.storage, model.variables) if not meta_variables.is_absent(v)]

    def finish(final: Crossing) -> Tensor:
        ends.update_metrics(final, ends.loss(final, False))
        return keras.ops.convert_to_tensor(model.optimizer.learning_rate)

    with probes.restoring(held):
        with flop.counting(model) as count, remote.whole():
            if mesh.group.leads:
                uncut.trace_evaluation(trial)
        arrays = mesh.group.broadcast({key: np.asarray(tensor) for key, tensor in uncut.final.items()})
        final = {key: backend.as_tensor(array) for key, array in arrays.items()}
        with access.watching(reads=True) as used, remote.absent_as_zeros():
            finish(final)
            backend.trace(backend.compiled(finish, "graph"), final)  # not every eager read can be watched
    model.reset_metrics()
    return list(used.values()), count


def _pipeline_state(
    stage: Stage,
    mesh: Mesh,
    remote: RemoteVariables,
    outside: list[Variable],
    used: list[Variable],
    global_seed: Variable,
) -> PipelineState:
    """Places the optimizer's variables on the stages, and returns the training's state.

    `outside` are the variables that all ranks alike found outside the layers, and `used` those that this stage reads.
    """
    model, update = stage.model, stage.update
    slots = [slot for slot in map(backend.storage, model.optimizer.variables) if id(slot) in update.owners]
    remote.distribute(slots, [update.owners[id(slot)] for slot in slots])
    for slot in update.common:
        meta_variables.fill(slot)
    draws = any(mesh.chain.all_gather(any(variable is global_seed for variable in used)))
    state = PipelineState(model, [*outside, *[global_seed] * draws], mesh, remote)
    state.note_drawing(used)
    known = set(map(id, [*state.everything(), *stage.sums]))
    strangers = [variable.name.removesuffix(":0") for variable in used if id(variable) not in known]
    if strangers := [name for names in mesh.chain.all_gather(strangers) for name in names]:
        raise HpcdlError(
            f"partitions: a layer uses the variable '{strangers[0]}', which the model does not know of, so its stage "
            "would never hear of a change to it. Make it an attribute of that layer"
        )
    placed = {id(backend.storage(weight)) for weight in model.weights} | update.owners.keys()
    remote.common = [variable for variable in state.shared if id(variable) not in placed]
    return state


def _warnings(uncut: UncutModel, trial: Batch, state: PipelineState, microbatches: Microbatches) -> list[str]:
    so = "it is worked out on each micro-batch, and the result depends on their number"
    warnings = probes.check_splitting(uncut, trial, state, so=so)
    norms = (layer for layer in layers.all_layers(uncut.model) if isinstance(layer, keras.layers.BatchNormalization))
    if microbatches.rows < _FEWEST_TO_NORMALIZE and (norm := next((n for n in norms if n.trainable), None)):
        warnings.append(
            f"'{norm.name}' normalizes each micro-batch alone, and one has only {microbatches.rows} of the samples. "
            "Raise batch_size, or lower microbatches"
        )
    return warnings
