"""Makes a model's `train_step` or `test_step`, whoever wrote it, give on a share what it gives on the whole batch.

Gradients are summed as they leave the tape, so whatever the step does to them, such as clipping, it does to the
batch's. Metrics are summed before they are read, so between steps every rank holds the totals.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hpcdl.frameworks.keras import backend, losses
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras, tf
from hpcdl.frameworks.keras.internals import access
from hpcdl.frameworks.keras.patching import Around, wrapping
from hpcdl.frameworks.keras.script.exchange import Exchange

Term = tuple[int, int]
"""A call of `add_loss`: the layer's id, and how often the layer had called it before in the step."""


@dataclass
class StepVariables:
    """What a model's steps were seen to touch. It adds up, since a script's own tf.function is seen only once."""

    metrics: dict[int, Any] = field(default_factory=dict)
    statistics: dict[int, Variable] = field(default_factory=dict)
    """The variables that the forward pass of training writes, as batch norm does."""
    used: dict[int, Variable] = field(default_factory=dict)
    """The variables that training reads or writes."""
    summed_terms: set[Term] = field(default_factory=set)
    """The calls of `add_loss` whose value adds the samples up."""


def counters_of(metrics: Iterable[Any]) -> list[Variable]:
    stored = (backend.storage(variable) for metric in metrics for variable in metric.variables)
    return list({id(variable): variable for variable in stored}.values())


class SharedPass:
    """One passage through the Python code of a step, which is either traced or run."""

    current: "SharedPass | None" = None

    def __init__(self, exchange: Exchange, known: StepVariables, *, training: bool, updates: bool = True) -> None:
        """Without `updates`, optimizers are only built."""
        self._exchange, self._known, self._training, self._updates = exchange, known, training, updates
        self.gradients: list[Tensor] = []
        self.terms: dict[Term, Tensor] = {}
        self._calls: Counter[int] = Counter()
        self._unsettled: dict[int, Any] = {}
        self._optimizers: list[Any] = []
        self._inside_metric = False

    @property
    def updates_unsummed(self) -> bool:
        return bool(self._optimizers) and not self.gradients

    def run(self, step: Callable[[Any], Any], data: Any) -> Any:
        exchange, known = self._exchange, self._known
        places: list[tuple[type, str, Around]] = [
            (tf.GradientTape, "gradient", self._gradient),
            (keras.Layer, "add_loss", self._add_loss),
        ]
        for kind in _with_subclasses(keras.Metric):
            places += [(kind, "update_state", self._update_metric)] * ("update_state" in vars(kind))
            places += [(kind, "result", self._read_metric)] * ("result" in vars(kind))
        places += [(keras.metrics.Mean, "update_state", self._update_mean)]
        places += [(keras.optimizers.LossScaleOptimizer, "apply", self.apply)]
        self._fraction = exchange.fraction.read_value()
        SharedPass.current = self
        try:
            with (
                wrapping(*places),
                losses.corrected(self._fraction, exchange.portion),
                access.watching(reads=True, made_in_traces=True) as used,
                access.watching(made_in_traces=True) as written,
            ):
                logs = step(data)
        finally:
            SharedPass.current = None
        counters = counters_of(known.metrics.values())
        if self._training:
            known.used |= used
            others = {*map(id, counters), *(id(backend.storage(v)) for o in self._optimizers for v in o.variables)}
            known.statistics |= {
                key: variable
                for key, variable in written.items()
                if key not in others and variable.dtype.is_floating and not variable.trainable
            }
        return self._settle(counters, logs)

    def apply(self, apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        self._optimizers.append(optimizer)
        if self._updates:
            return apply(optimizer, grads, trainable_variables)
        if not optimizer.built and trainable_variables is not None:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(list(trainable_variables))
            optimizer.built = True
        return None

    def _settle(self, counters: list[Variable], logs: Any) -> Any:
        statistics = list(self._known.statistics.values()) if self._training else []
        values = tf.nest.flatten(logs)
        numbers = [place for place, value in enumerate(values) if _is_number(value)]
        means = [*(variable.read_value() for variable in statistics), *(values[place] for place in numbers)]
        means = self._exchange.settle(counters, means)
        for variable, mean in zip(statistics, means, strict=False):
            variable.assign(mean)
        for place, mean in zip(numbers, means[len(statistics) :], strict=True):
            values[place] = mean
        return tf.nest.pack_sequence_as(logs, values)

    def _gradient(
        self, gradient: Callable[..., Any], tape: Any, target: Any, sources: Any, *rest: Any, **options: Any
    ) -> Any:
        found = gradient(tape, target, sources, *rest, **options)
        flat = tf.nest.flatten(found)
        weights = [
            place
            for place, source in enumerate(tf.nest.flatten(sources))
            if isinstance(source, keras.Variable | tf.Variable) and flat[place] is not None
        ]
        # A tape takes the gradient of an unreduced loss's sum.
        of_mean = all(part.shape.rank in (0, None) for part in tf.nest.flatten(target))
        summed = self._exchange.gradients([flat[place] for place in weights], of_mean=of_mean)
        self.gradients += summed
        for place, total in zip(weights, summed, strict=True):
            flat[place] = total
        return tf.nest.pack_sequence_as(found, flat)

    def _add_loss(self, add_loss: Callable[..., None], layer: Any, loss: Any) -> None:
        term = (id(layer), self._calls[id(layer)])
        self._calls[id(layer)] += 1
        if isinstance(loss, tf.Tensor):
            self.terms[term] = loss
            if term in self._known.summed_terms:
                loss /= tf.cast(self._fraction, loss.dtype)
        add_loss(layer, loss)

    def _update_metric(self, update: Callable[..., Any], metric: Any, *arguments: Any, **options: Any) -> Any:
        self._known.metrics[id(metric)] = self._unsettled[id(metric)] = metric
        before, self._inside_metric = self._inside_metric, True
        try:
            return update(metric, *arguments, **options)
        finally:
            self._inside_metric = before

    def _update_mean(self, update: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
        """Weights a single number for a share, such as its loss, by the share's part of the batch."""
        if sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0:
            sample_weight = self._fraction
        return update(metric, values, sample_weight=sample_weight)

    def _read_metric(self, result: Callable[..., Any], metric: Any) -> Any:
        if self._unsettled and not self._inside_metric:
            counters, self._unsettled = counters_of(self._unsettled.values()), {}
            self._exchange.settle(counters)
        return result(metric)


def _is_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating and value.shape.rank == 0


def _with_subclasses(kind: type) -> Iterator[type]:
    found: list[Any] = [kind]
    for known in found:
        found += [subclass for subclass in known.__subclasses__() if subclass not in found]
    return iter(found)
