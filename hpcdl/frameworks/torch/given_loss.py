"""Works out the loss and the metrics that the step's keys name, for a module without a `training_step`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpcdl.data.feed import by_step
from hpcdl.data.ragged import Ragged, values_of
from hpcdl.data.rollout import Backend
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Module, Tensor, torch, widened
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.device_batch import ROWS, Counted, Microbatch
from hpcdl.frameworks.torch.losses import Criterion, has_labels
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.ragged_targets import TargetRows
from hpcdl.frameworks.torch.wiring import Tensors, leaves
from hpcdl.spec.base import as_list
from hpcdl.spec.train import TrainSpec
from hpcdl.train.inputs import TrainingData

_TORCH = Backend(torch, lambda values, other: torch.as_tensor(values, dtype=other.dtype, device=other.device))

_ROUNDING = 1e-3
"""How far a probability that was unpacked or interpolated may lie outside 0 to 1."""


@dataclass(frozen=True)
class _Term:
    """The loss and the metrics of one target."""

    key: Any
    field: str
    loss: Criterion
    factor: float
    weights: str | None
    mask: str | None
    metrics: list[Criterion]
    weights_source: str | None
    """The ragged field that the weights have an entry for each row of, if they do."""


class _Compared(NamedTuple):
    """The arguments of a loss, with an entry for each sample, or for each row of a ragged target."""

    output: Any
    target: Tensor
    weight: Tensor | None
    mask: Tensor | None


class GivenLoss(Objective):
    """Calls the module on `inputs`, and compares its outputs with `targets` by `loss`, in each step of a rollout."""

    def __init__(self, spec: TrainSpec, module: Module, device: Device, data: TrainingData) -> None:
        super().__init__(spec, module, device, data)
        if not spec.loss:
            raise HpcdlError(f"loss: {type(module).__name__} has no training_step, so the step needs this key")
        self._rollout, self._dataset = data.rollout, data.dataset
        self._terms = [self._term(key, field, data.masks.get(field)) for key, field in self.wiring.targets.items()]
        self._classes: dict[Any, int] = {}
        """The number of classes of each target that holds labels, by its key."""

    def _term(self, key: Any, field: str, mask: str | None) -> _Term:
        spec, own, ragged = self.spec, self.wiring.for_target, self._dataset.ragged
        loss = Criterion("loss", own(spec.loss, key), field, self.device, ragged=field in ragged)
        weights = own(spec.weights, key)
        source = self._dataset.sources_of([weights])[0] if weights else None
        if source in ragged and field not in ragged:
            raise HpcdlError(f"weights: '{weights}' is ragged, and its target '{field}' is not")
        if weights and not loss.takes_weights:
            raise HpcdlError(f"weights: the loss {loss.name} would ignore them. Give it a third parameter, weight")
        if self._rollout and loss.is_named and "cross_entropy" in loss.name:
            raise HpcdlError(f"rollout: under {loss.name} the model gives logits, which cannot go back as '{field}'")
        names = own(spec.metrics, key, []) if isinstance(spec.metrics, dict) else as_list(spec.metrics or [])
        exclusive = loss.name != "binary_cross_entropy"
        metrics = [Criterion("metrics", name, field, self.device, exclusive_classes=exclusive) for name in names]
        for criterion in (loss, *metrics) if mask else ():
            criterion.check_takes_masks()
        return _Term(
            key,
            field,
            loss,
            own(spec.loss_weights, key, 1.0),
            weights,
            mask,
            metrics,
            source if source in ragged else None,
        )

    def check(self, piece: Microbatch) -> None:
        """Checks the call, and finds the targets that are labels, whose valid ones must be counted before each step."""
        tensors = by_step(piece.tensors)[0]
        self.wiring.check_call(tensors)
        with self.device.autocast(self.spec.precision), self.wiring.explaining(tensors):
            outputs = self.wiring.paired(self.wiring.call(tensors))
        for term in self._terms:
            output, target, *_ = self._compared(term, outputs[term.key], tensors, piece)
            names = {criterion.name for criterion in (term.loss, *term.metrics) if criterion.is_named}
            if names & {"cross_entropy", "accuracy"} and torch.is_tensor(output) and has_labels(output, target):
                self._classes[term.key] = output.shape[1]
            if self._rollout:
                self._rollout.check_output(term.field, output.shape if torch.is_tensor(output) else None, target.shape)

    def count_valid(self, arrays: Mapping[str, Any]) -> dict[Counted, int]:
        counts: dict[Counted, int] = {}
        for step, fields in enumerate(by_step(arrays)):
            for term in self._terms:
                target, classes = values_of(fields[term.field]), self._classes.get(term.key)
                if isinstance(ragged := fields[term.field], Ragged):
                    counts[ROWS, term.field] = len(target)
                    if term.weights_source and not np.array_equal(fields[term.weights_source].counts, ragged.counts):
                        raise HpcdlError(f"weights: in some samples '{term.weights}' is not as long as '{term.field}'")
                if classes and (largest := target.max(initial=0)) >= classes:
                    raise HpcdlError(
                        f"targets: '{term.field}' has the class {largest:g}, but the model gives scores for {classes} "
                        "classes, which count from 0"
                    )
                if term.loss.is_named and term.loss.name == "binary_cross_entropy" and not term.weights:
                    _check_probabilities(term.field, target)
                mask = values_of(fields[term.mask]) if term.mask else None
                if (valid := term.loss.valid(target, mask, are_labels=bool(classes))) is not None:
                    counts[step, term.key] = int(np.count_nonzero(valid))
        return counts

    def compile(self) -> None:
        self.module.compile()

    def loss(self, piece: Microbatch) -> Tensor:
        fields, *later = by_step(piece.tensors)
        outputs, loss = self._step(fields, piece, 0)
        for step, following in enumerate(later, 1):
            assert self._rollout
            fed = {
                term.field: widened(outputs[term.key]).reshape(fields[term.field].shape) for term in self._terms[::-1]
            }
            fields = self._rollout.advance(fields, fed, following, _TORCH)
            outputs, own = self._step(fields, piece, step)
            loss = loss + own
        return loss / (1 + len(later)) if later else loss

    def _step(self, fields: Tensors, piece: Microbatch, step: int) -> tuple[dict[Any, Any], Tensor]:
        """The outputs of one step of the rollout, and the piece's part of that step's loss."""
        prefix, parts = "" if self.training else "val_", []
        with self.device.autocast(self.spec.precision):
            outputs = self.wiring.paired(self.wiring.call(fields))
            for term in self._terms:
                label = (
                    f"{prefix}{term.key if isinstance(term.key, str) else term.field}_"
                    if len(self._terms) > 1
                    else prefix
                )
                compared = self._compared(term, outputs[term.key], fields, piece)
                part = self._part(term, compared, piece, step)
                if len(self._terms) > 1:
                    self.sums.add(f"{label}loss", part, piece.rows, factor=piece.total)
                self._measure(term, compared, piece.counts(term.field)[0], label)
                parts.append(part if term.factor == 1 else part * term.factor)
        loss = sum(parts[1:], parts[0])
        self.sums.add(f"{prefix}loss", loss, piece.rows, factor=piece.total)
        return outputs, loss

    def _compared(self, term: _Term, output: Any, fields: Tensors, piece: Microbatch) -> _Compared:
        target, weight, mask = (fields[name] if name else None for name in (term.field, term.weights, term.mask))
        if term.field not in piece.lengths:
            return _Compared(output, target, weight, mask)
        rows = TargetRows(term.field, piece.lengths[term.field], self.spec.collate, self.device.torch)
        if weight is not None:
            weight = rows.of(weight) if term.weights_source else rows.repeated(weight)
        return _Compared(rows.of_output(output), rows.of(target), weight, None if mask is None else rows.of(mask))

    def _part(self, term: _Term, compared: _Compared, piece: Microbatch, step: int) -> Tensor:
        (own, everywhere), given = piece.counts(term.field), len(compared.target)
        if not own:  # The sum of no rows is 0, and still leads back to the weights.
            return sum(widened(tensor).sum() for _, tensor in leaves(compared.output))
        if not term.loss.is_named:
            return term.loss.mean(*compared) * (own / everywhere)
        total, count = term.loss.total(*compared)
        whole = piece.valid[step, term.key] if (step, term.key) in piece.valid else count / given * everywhere
        return total * (own / given / max(whole, 1))

    def _measure(self, term: _Term, compared: _Compared, rows: int, label: str) -> None:
        compared = compared._replace(weight=None)
        for metric in term.metrics if rows else ():
            with torch.no_grad():
                if metric.is_named:
                    (total, count), factor = metric.total(*compared), rows / len(compared.target)
                    reduce: Any = "root" if metric.name == "rmse" else "mean"
                    self.sums.add(label + metric.name, total, count * factor, factor=factor, reduce=reduce)
                else:
                    self.sums.add(label + metric.name, metric.mean(*compared), rows, factor=rows)


def _check_probabilities(field: str, target: np.ndarray) -> None:
    """PyTorch takes any number as a target of binary cross entropy, such as a -1 that stands for a missing label."""
    for value in (target.min(initial=0), target.max(initial=0)):
        if not -_ROUNDING <= value <= 1 + _ROUNDING and not np.isnan(value):
            raise HpcdlError(
                f"targets: '{field}' has the value {value:g}, and binary_cross_entropy needs values from 0 to 1. "
                "Do not standardize this field, and leave out unknown labels with 'missing: mask' or with weights"
            )
