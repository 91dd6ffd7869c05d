"""One launch of a `scale` step: trains for a few steps, times them, and saves neither a checkpoint nor a model."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpcdl.data.feed import Feed, Share, read_ahead
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.store.atomic import write_record
from hpcdl.train.checkpoint import Position
from hpcdl.train.context import Context
from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.failure import NotFinite
from hpcdl.train.framework import Framework
from hpcdl.train.learner import Learner, LoadedBatch, Setup
from hpcdl.train.loop import divergence
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.sizing.noise import FEWEST_BATCHES, GradientSketcher, noise_scale
from hpcdl.train.sizing.records import (
    MEASUREMENT_FILE,
    Measurement,
    MeasurementRequest,
    NoiseScale,
    Seconds,
    StepTiming,
)
from hpcdl.train.strategies.downpour import Downpour

_UNTIMED_STEPS = 3
"""They compile, and use up what was read ahead."""
_SHORTEST_TIMING, _MOST_TIMED_STEPS = 1.0, 200
_MOST_STEPS_PER_READ, _FEWEST_READS = 20, 3
_LONGEST_READ = 0.02
"""The most seconds of loading in one read of several steps. Longer ones would hide slow loading from a short run."""
_VALIDATION_STEPS = 5
_NOISE_BATCHES = (32, 64, 128, 256)
"""After so many, the noise scale is estimated, and kept if its interval is no wider than `_PRECISE_ENOUGH`."""
_PRECISE_ENOUGH = 1.5


def measure(framework: Framework, setup: Setup, stop: StopRequest, cluster: ClusterSpec | None, number: int) -> None:
    """Measures what the task asks for, and writes the `Measurement`.

    With a `cluster`, these ranks are its group `number`, and the steps are those of `hybrid`.
    """
    request, group = MeasurementRequest.model_validate(setup.task.measure), setup.group
    coordinator = CoordinatorClient(cluster, number, group) if cluster else None
    context = Context(framework, replace(setup, choices=request.choices), lambda value: value)
    steps, data = _Steps(context, stop, coordinator), context.learner.data
    if (largest := request.shares[0] * group.size * request.most_nodes) > data.feed().samples:
        raise HpcdlError(
            f"the timing on the most nodes needs a batch of {largest:,}, and the train split has only "
            f"{data.feed().samples:,} samples; lower scale.nodes or scale.train.batch_size"
        )
    noise = None if request.noise_after is None else steps.measure_noise(request.shares[0], request.noise_after)
    # Quick steps are timed more often, but not beyond the training's length, at which a scheduler may refuse to go on.
    spare = context.epochs.steps_before(setup.spec.epochs) // (2 * setup.groups * len(request.shares))
    timings = [steps.time_training(share, request.steps, min(spare, _MOST_TIMED_STEPS)) for share in request.shares]
    if data.validation and group.on_one_node and not cluster:
        for timing in timings:
            timing.validation = steps.time_validation(data.validation, timing.share)
    group.barrier()
    latency = statistics.median(_durations(lambda: group.sum([0.0]), 21))
    measurement = Measurement(
        timings=timings,
        latency=latency,
        gradient_bytes=sum(w.size * np.dtype(w.dtype).itemsize for w in context.learner.weights if w.decay is None),
        train_samples=data.feed().samples,
        validation_samples=data.validation.samples if data.validation else 0,
        device=context.learner.device,
        warnings=context.learner.warnings,
        choices=context.learner.choices,
        has_statistics=any(weight.decay is not None for weight in context.learner.weights),
        most_servers=_most_servers(context.learner),
        noise=noise,
    )
    if group.chief:
        write_record(setup.task.out / MEASUREMENT_FILE, measurement.model_dump())
    if coordinator:
        coordinator.adjourn()


def _most_servers(learner: Learner) -> int | None:
    """All weights over the largest part of them that one server must hold alone."""
    if learner.divisibility == "model":
        return 1
    whole = [weight.size for weight in learner.weights if learner.divisibility == "tensor" or not weight.divisible]
    return sum(weight.size for weight in learner.weights) // max(whole) if any(whole) else None


class _Steps:
    """Takes training steps as the loop does, with any batch size, and without epochs or callbacks."""

    def __init__(self, context: Context, stop: StopRequest, coordinator: CoordinatorClient | None) -> None:
        self._context, self._stop, self._coordinator = context, stop, coordinator
        self._learner, self._group, self._feed = context.learner, context.group, context.learner.data.feed()
        self._servers = Downpour(context, coordinator) if coordinator else None
        self._readers = itertools.count(self._group.job_rank - self._group.rank, self._group.job_size)
        """Numbers the readers, so that each has its own order of the samples, also among the groups."""
        if self._servers:
            self._servers.replication.start()
        self._learner.begin(Position(), training=True)

    def time_training(self, share: int, steps: int, most_steps: int) -> StepTiming:
        """Times `steps` steps, and up to `most_steps` if they are quick."""
        size = share * self._group.size
        self._context.progress.expect("compiling")  # no step is reported while the loading is timed
        together = self._steps_per_read(self._feed, size)
        read, numbers = self._reader(self._feed, size, together), itertools.count()
        reads = _durations(lambda: read(next(numbers)), 1 + max(steps // together, _FEWEST_READS))[1:]
        loading = _summary([seconds / together for seconds in reads])
        together = max(min(together, int(_LONGEST_READ / loading.mean)), 1)
        batches = self._batches(self._feed, size, together)
        for _ in range(_UNTIMED_STEPS):
            self._train(next(batches), "warming up")
        for _ in range(_UNTIMED_STEPS * (together - 1)):  # the rest of what was read ahead
            next(batches)
        if self._coordinator:
            self._coordinator.broadcast()  # all groups begin together
        whole: list[float] = []
        busy: list[float] = []
        wants_more = True
        while wants_more:
            started = time.perf_counter()
            batch = next(batches)
            loaded, done = time.perf_counter(), len(whole) + 1
            is_short = done < steps or (sum(whole) < _SHORTEST_TIMING and done < most_steps)
            wants_more = self._train(batch, f"timing batches of {size:,}", is_short)[1]
            whole.append(time.perf_counter() - started)
            busy.append(whole[-1] - (loaded - started))
        if self._coordinator:
            for _ in range(_UNTIMED_STEPS):  # or the slower groups' last steps would have the servers to themselves
                self._train(next(batches), "waiting for the other groups")
            for others_whole, others_busy in self._coordinator.gather([whole, busy])[1:]:
                whole, busy = whole + others_whole, busy + others_busy
        return StepTiming(share=share, step=_summary(whole), busy=_summary(busy), loading=loading)

    def time_validation(self, feed: Feed, share: int) -> float:
        size = min(share * self._group.size, feed.samples)
        batches = self._batches(feed, size, self._steps_per_read(feed, size))

        def evaluate() -> None:
            self._learner.evaluate(next(batches), Position())
            self._learner.metric_sums()  # waits for the device
            self._show("timing the validation")

        self._context.progress.expect("compiling")
        self._learner.begin(Position(), training=False)
        return statistics.fmean(_durations(evaluate, _UNTIMED_STEPS + _VALIDATION_STEPS)[_UNTIMED_STEPS:])

    def measure_noise(self, share: int, after: int) -> NoiseScale | None:
        """Trains `after` steps, and estimates the noise scale. None if too few batches have finite gradients."""
        context, samples = self._context, self._feed.samples
        size = share * self._group.size
        after = min(after, context.epochs.steps_before(context.spec.epochs) // 10)
        for batch in itertools.islice(self._batches(self._feed, size), after):
            loss = self._train(batch, "training, to measure the gradient noise")[0]
            if trouble := divergence(loss, self._learner.loss_scale):
                raise NotFinite(
                    f"{trouble} in step {context.position.step}. "
                    "Look for NaN or unnormalized values in the data, or lower the learning rate"
                )
        size = min(size, max(self._group.size, samples // _NOISE_BATCHES[0]))
        sketcher, sketches = GradientSketcher(self._learner), []
        # With gradient_lag, the first gradient is still one from before.
        late = int(context.spec.gradient_lag)
        batches = itertools.islice(self._batches(self._feed, size), min(samples // size, _NOISE_BATCHES[-1] + late))
        for number, batch in enumerate(batches):
            self._learner.backward(batch, context.position)
            sketch = sketcher.sketch()
            self._finish_step("measuring the gradient noise")
            if number < late or not np.isfinite(sketch).all():
                continue
            sketches.append(sketch)
            if len(sketches) in _NOISE_BATCHES:
                _, low, high = noise_scale(sketches, size, samples)
                if self._group.broadcast(high <= _PRECISE_ENOUGH * low):
                    break
        if len(sketches) < FEWEST_BATCHES:
            return None
        estimate, low, high = noise_scale(sketches, size, samples)
        return NoiseScale(
            estimate=estimate, low=low, high=high, after_steps=after, batches=len(sketches), batch_size=size
        )

    def _steps_per_read(self, feed: Feed, size: int) -> int:
        """The loop reads small batches many at a time, which is far quicker. A group under `hybrid` does not."""
        return 1 if self._servers else min(feed.steps_per_read(size), _MOST_STEPS_PER_READ, feed.samples // size)

    def _reader(self, feed: Feed, size: int, together: int) -> Callable[[int], list[Share]]:
        """Gives `together` full batches for each number, through any number of epochs."""
        # Not drawn in `read`: the ranks must agree on the order, however far each one's thread has read ahead.
        per_epoch, first_epoch, readers = feed.samples // size // together, next(self._readers) << 32, {}

        def read(number: int) -> list[Share]:
            epoch, place = divmod(number, per_epoch)
            if epoch not in readers:
                readers[epoch] = feed.bulk_reader(size, self._context.spec.seed, first_epoch + epoch, shuffle=True)
            return readers[epoch](range(place * together, (place + 1) * together))

        return read

    def _batches(self, feed: Feed, size: int, together: int = 1) -> Iterator[LoadedBatch]:
        """Endless full batches, of which a thread reads `together` at a time."""
        self._context.progress.expect("compiling")
        loaded = map(self._learner.load, read_ahead(self._reader(feed, size, together), range(sys.maxsize)))
        return (batch for batch, _ in itertools.pairwise(loaded))

    def _train(self, batch: LoadedBatch, text: str, wants_more: bool = False) -> tuple[float, bool]:
        """One step. Gives its loss, and whether any rank of the group `wants_more`."""
        if self._servers:
            loss = self._servers.step(batch)
            self._servers.exchange(Turn(range(1)))
        else:
            loss = self._learner.backward(batch, self._context.position)
            self._learner.step()
        return self._finish_step(text, loss, wants_more)

    def _finish_step(self, text: str, loss: float = 0.0, wants_more: bool = False) -> tuple[float, bool]:
        context, group = self._context, self._group
        context.position = Position(0, context.position.step + 1)
        fault_point("scale.step", step=context.position.step, rank=group.job_rank, ranks=group.job_size)
        loss, more, stop = group.sum([loss, wants_more, self._stop.asked(leader=group.leads)])
        if stop:
            raise Stopped
        self._show(text)
        return float(loss), bool(more)

    def _show(self, text: str) -> None:
        self._context.progress.show(text, self._context.position.step)


def _durations(work: Callable[[], object], count: int) -> list[float]:
    times = [time.perf_counter()]
    for _ in range(count):
        work()
        times.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(times)]


def _summary(seconds: Sequence[float]) -> Seconds:
    return Seconds(mean=statistics.fmean(seconds), deviation=statistics.stdev(seconds), count=len(seconds))
