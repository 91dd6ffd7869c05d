"""One rank's stage, as a `Replica` whose passes go through the whole chain of stages."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend, losses, optimizers, precision
from hpcdl.frameworks.keras.backend import Mode, Tensor, Variable, keras, tf
from hpcdl.frameworks.keras.internals import access, meta_variables, passes
from hpcdl.frameworks.keras.internals.passes import Backward, Passes
from hpcdl.frameworks.keras.packing import Gradients, Packing
from hpcdl.frameworks.keras.pipeline.ends import PipelineEnds
from hpcdl.frameworks.keras.pipeline.mesh import Mesh
from hpcdl.frameworks.keras.pipeline.schedule import one_forward_one_backward
from hpcdl.frameworks.keras.pipeline.segment import Crossing, Segment
from hpcdl.frameworks.keras.pipeline.update import StageUpdate
from hpcdl.frameworks.keras.replica import Batch, Replica
from hpcdl.train import allocator

ops = keras.ops
Split = Callable[[Batch], list[Batch]]
Arrived = tuple[Any, bool | None]
"""What a stage starts from: a crossing, or in the first stage a batch's data, and the value of `training` there."""
Shares = tuple[np.ndarray, np.ndarray | None]
"""A micro-batch's fraction of the batch, and its portion of each divisor of this stage's losses."""


class Stage(Replica):
    """The compiled passes of one stage, and the messages to its neighbours."""

    def __init__(self, segment: Segment, ends: PipelineEnds, mesh: Mesh, mode: Mode, split: Split) -> None:
        super().__init__(segment.graph.model, mode, mesh.peers.sum)
        self.variables, self.stage = segment.trainable, mesh.stage
        self._segment, self._ends, self._mesh, self._split = segment, ends, mesh, split
        self._evaluate = backend.compiled(self._evaluate_stage, mode)
        self._divisors = backend.compiled(self._find_divisors, "graph")
        self._passes = Passes(self._forward_pass, mode)
        self._through = backend.compiled(self._last_passes, mode)
        self._has_divisors: dict[bool, bool] = {}
        """Whether a loss in any stage has a divisor that depends on the data, in training and in evaluation."""
        self._answered: list[str] | None = None
        """The keys of the tensors that the next stage returns gradients for."""
        self._answering: list[str] = []
        self.sums: list[Variable] = []
        """The sums of the micro-batches' packed gradients. They have memory only during a step."""
        self.update: StageUpdate

    def trace_evaluation(self, example: Batch) -> None:
        backend.trace(self._evaluate, self._traced_arrival(example, False), (example.fraction, None))
        self._has_divisors[False] = any(self._mesh.chain.all_gather(self._divisor_count[False]))

    def trace_training(self, example: Batch) -> None:
        """Traces all stages in turn: shapes go down the chain, and which tensors have gradients comes back."""
        mesh, function = self._mesh, self._through if self._mesh.last else self._passes.compiled
        backend.trace(function, self._traced_arrival(example, True), (example.fraction, None))
        if not mesh.first:
            mesh.send(mesh.stage - 1, self._answering)
            mesh.flush()
        self._has_divisors[True] = any(mesh.chain.all_gather(self._divisor_count[True]))
        self.update = StageUpdate(self.model.optimizer, self.variables, self.packing, mesh, self.mode)

    @property
    def loss_is_mean_over_samples(self) -> bool:
        return not (self._has_divisors[True] or losses.has_sums(self.model))

    def gradients(self, batch: Batch) -> tuple[Gradients, float]:
        mesh, pieces = self._mesh, self._split(batch)
        shares = self._all_shares(pieces, True)
        if not pieces:
            return self.packing.zeros(), 0.0
        allocator.return_free_memory()  # the gaps that freed tensors leave in the heap can outgrow the stage itself
        for variable in self.sums:
            meta_variables.zero(variable)
        waiting: dict[int, Backward] = {}
        sparse, loss = [], 0.0
        for forward, number in one_forward_one_backward(mesh.stage, mesh.stages, len(pieces)):
            if forward and mesh.last:
                (returned, rows), part = self._through(self._arrival(pieces[number], True), shares[number])
                loss += float(part)
            elif forward:
                (leaving, training), waiting[number] = self._passes(self._arrival(pieces[number], True), shares[number])
                self._pass_on(leaving, training)
            else:
                if not mesh.last:
                    returned, rows = waiting.pop(number)(mesh.receive(mesh.stage + 1)[1])
                sparse.append(rows)
                if not mesh.first:
                    mesh.send(mesh.stage - 1, None, returned)
        mesh.flush()
        joined = keras.tree.map_structure(lambda *parts: ops.concatenate(parts), *sparse)
        return Gradients([meta_variables.take(variable) for variable in self.sums], joined), loss

    def apply(self, gradients: Gradients) -> None:
        self.update.apply(gradients)

    def finalize(self) -> None:
        self.update.finalize()

    def share_counters(self) -> None:
        self.update.share_counters()

    def of_first_learning_stage(self, value: int) -> int:
        return self._mesh.chain.broadcast(value, self.update.followed) if self.update.followed else value

    def evaluate(self, batch: Batch) -> None:
        pieces = self._split(batch)
        for piece, shares in zip(pieces, self._all_shares(pieces, False), strict=True):
            self._pass_on(*self._evaluate(self._arrival(piece, False), shares))
        self._mesh.flush()

    def save(self, path: Path) -> None:
        """Saves the model by way of a folder, since Keras would put the whole archive together in memory."""
        with TemporaryDirectory(dir=path.parent) as folder, zipfile.ZipFile(path, "w") as archive:
            self.model.save(folder, zipped=False)
            for file in sorted(Path(folder).rglob("*")):
                if file.is_file():
                    archive.write(file, file.relative_to(folder))

    def _arrival(self, piece: Batch, phase: bool) -> Arrived:
        if self._mesh.first:
            self._mesh.flush()
            return piece.data, phase
        training, crossing = self._mesh.receive(self._mesh.stage - 1)
        return crossing, training

    def _pass_on(self, leaving: Crossing, training: Any) -> None:
        if not self._mesh.last:
            self._mesh.send(self._mesh.stage + 1, None if training is None else bool(training), leaving)

    def _all_shares(self, pieces: list[Batch], phase: bool) -> list[Shares]:
        """The `Shares` of each micro-batch.

        A mean over a mask or weights needs a forward pass first, for its divisor.
        """
        own = np.zeros((len(pieces), self._divisor_count[phase]))
        for number, piece in enumerate(pieces if self._has_divisors[phase] else ()):
            leaving, training, own[number] = self._divisors(self._arrival(piece, phase), phase)
            self._pass_on(leaving, training)
        self._mesh.flush()
        if not self._divisor_count[phase]:
            return [(piece.fraction, None) for piece in pieces]
        return [(piece.fraction, portion) for piece, portion in zip(pieces, self._portions(own), strict=True)]

    def _traced_arrival(self, example: Batch, phase: bool) -> Arrived:
        if self._mesh.first:
            return self._split(example)[0].data, phase
        return self._mesh.receive(self._mesh.stage - 1)[0]

    def _announce(self, leaving: Crossing, training: bool | None) -> None:
        if not self._mesh.last:
            self._mesh.send(self._mesh.stage + 1, (passes.specs(leaving), training))
            self._mesh.flush()

    # The rest is traced.

    def _run(self, arrived: Arrived, phase: bool) -> tuple[Crossing, bool | None, Tensor]:
        """Runs the segment. The last stage also gives the loss."""
        crossing = self._ends.start(arrived[0]) if self._mesh.first else arrived[0]
        leaving, training = self._segment.run(crossing, phase, arrived[1])
        return leaving, training, self._ends.loss(leaving, phase) if self._mesh.last else None

    def _run_share(self, arrived: Arrived, shares: Shares, phase: bool) -> tuple[Crossing, bool | None, Tensor]:
        (fraction, portions), asked = shares, []

        def portion(divisor: Tensor) -> Tensor:
            asked.append(divisor)
            return fraction if portions is None else portions[len(asked) - 1]

        with losses.corrected(fraction, portion):
            leaving, training, loss = self._run(arrived, phase)
        if phase not in self._divisor_count:
            self._divisor_count[phase] = len(asked)
            self._announce(leaving, training)
        return leaving, training, loss

    def _find_divisors(self, arrived: Arrived, phase: bool) -> tuple[Crossing, bool | None, Tensor]:
        divisors = []

        def note(divisor: Tensor) -> Tensor:
            divisors.append(divisor)
            return divisor

        with keras.StatelessScope(), losses.corrected(1.0, note):
            leaving, training, _ = self._run(arrived, phase)
        return {} if self._mesh.last else leaving, training, ops.convert_to_tensor(divisors, "float32")

    def _evaluate_stage(self, arrived: Arrived, shares: Shares) -> tuple[Crossing, bool | None]:
        leaving, training, loss = self._run_share(arrived, shares, False)
        if not self._mesh.last:
            return leaving, training
        self._ends.update_metrics(leaving, loss)
        return {}, None

    def _last_passes(self, arrived: Arrived, shares: Shares) -> tuple[Any, Tensor]:
        """The last stage's forward and backward pass as one graph, since nothing comes between them."""
        loss, backward, _ = self._forward_pass(arrived, shares)
        return backward({}), loss

    def _forward_pass(self, arrived: Arrived, shares: Shares) -> tuple[Any, Backward, Crossing]:
        mesh, fraction = self._mesh, shares[0]
        given = {} if mesh.first else arrived[0]
        sources = {key: t for key, t in given.items() if t.dtype.is_floating and self._segment.learns(key)}
        before = [backend.storage(weight).read_value() for weight in self._segment.weights]
        with access.watching() as written, tf.GradientTape() as tape:
            tape.watch(sources)
            leaving, training, loss = self._run_share(arrived, shares, True)
            if mesh.last:
                # Keras takes the gradient of an unreduced loss's sum.
                part = ops.sum(loss) if len(loss.shape) else loss * ops.cast(fraction, loss.dtype)
                targets = {"objective": precision.scaled(self.model.optimizer, part)}
            else:
                if self._answered is None:
                    self._answered = mesh.receive(mesh.stage + 1)[0]
                targets = {key: tf.identity(leaving[key]) for key in self._answered}
        statistics = list(self._statistics(before, written))

        def backward(seeds: Crossing) -> tuple[Crossing, list]:
            wanted = (sources, [backend.storage(variable) for variable in self.variables])
            if targets and any(wanted):
                returned, gradients = tape.gradient(targets, wanted, seeds or None)
            else:
                returned, gradients = {}, [None] * len(self.variables)
            self._answering = [key for key, gradient in returned.items() if gradient is not None]
            sparse = self._add_up(gradients, statistics, fraction)
            return {key: backend.as_tensor(returned[key]) for key in self._answering}, sparse

        if not mesh.last:
            return (leaving, training), backward, targets
        self._note_loss(leaving, loss, part)
        return part, backward, {}

    def _note_loss(self, final: Crossing, loss: Tensor, part: Tensor) -> None:
        guarded = optimizers.dynamic_scale(self.model.optimizer) is not None
        before = [(v, v.read_value()) for v in map(backend.storage, self.model.metrics_variables) if guarded]
        self._ends.update_metrics(final, loss)
        for variable, value in before:
            variable.assign(ops.where(ops.isfinite(part), variable.read_value(), value))

    def _statistics(self, before: list[Tensor], written: dict[int, Variable]) -> Iterator[tuple[Variable, Tensor]]:
        """Yields what the pass has assigned to weights, and puts them back, so that they move once in a step."""
        for weight, value in zip(self._segment.weights, before, strict=True):
            if id(stored := backend.storage(weight)) in written:
                after = stored.read_value()
                stored.assign(value)
                overflows = optimizers.dynamic_scale(self.model.optimizer) is not None and after.dtype.is_floating
                yield weight, ops.where(ops.isfinite(after), after, value) if overflows else after

    def _add_up(self, gradients: list[Tensor], statistics: list[tuple[Variable, Tensor]], fraction: Tensor) -> list:
        """Adds dense gradients to `sums`, so that each is freed as soon as it is made. Returns the sparse ones."""
        if is_first := not hasattr(self, "packing"):
            self.packing = Packing(self.variables, gradients, [weight for weight, _ in statistics])
        with meta_variables.substituting(statistics):
            dense, sparse = self.packing.pack(gradients, fraction)
        if is_first:
            with tf.init_scope():
                self.sums = [
                    meta_variables.empty(zeros.shape, zeros.dtype, "sum") for zeros in self.packing.zeros().dense
                ]
        for variable, gradient in zip(self.sums, dense, strict=True):
            variable.assign_add(gradient, read_value=False)
        return sparse
