"""Runs the members of an ensemble side by side, and makes one output of theirs: the mean, with its spread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.errors import HpcdlError
from hpcdl.train.predict.forecaster import Arrays, Forecaster, Lead
from hpcdl.train.predict.trained_model import SPREAD, ModelOutput, TrainedModel

_ROUNDING = 0.02
"""How far the sum of probabilities may be from 1, which allows for bfloat16."""


class EnsembleForecaster(Forecaster):
    """A `Forecaster` for all members. In a rollout each member is fed its own outputs, and never the mean."""

    gives_spread = True

    def __init__(self, members: Mapping[str, TrainedModel], dataset: Dataset, steps: int | None) -> None:
        super().__init__(next(iter(members.values())), dataset, steps)
        self._members = members
        self._forecasters = [Forecaster(model, dataset, steps) for model in members.values()]

    def leads(self, indices: np.ndarray, arrays: Arrays) -> Iterator[Lead]:
        return map(self._joined, zip(*(each.leads(indices, arrays) for each in self._forecasters), strict=True))

    def without_truth(self, arrays: Arrays) -> Lead:
        return self._joined([each.without_truth(arrays) for each in self._forecasters])

    def _joined(self, leads: Sequence[Lead]) -> Lead:
        first, layout = next(iter(self._members)), _layout(leads[0])
        by_name: dict[str, list[ModelOutput]] = {}
        for (name, model), lead in zip(self._members.items(), leads, strict=True):
            if _layout(lead) != layout:
                raise HpcdlError(
                    f"model: the members' outputs have no mean, as {first} gives {_shapes(leads[0])} and "
                    f"{name} gives {_shapes(lead)}"
                )
            for output in lead.outputs:
                is_logits = output.rule == 0.0 or model.targets.get(output.name, {}).get("logits", False)
                by_name.setdefault(output.name, []).append(_to_average(output, name, is_logits=is_logits))
        for name in (name for name in by_name if name + SPREAD in by_name):
            raise HpcdlError(
                f"model: the spread of '{name}' needs the name of the target '{name}{SPREAD}'; rename that"
            )
        return replace(leads[0], outputs=[_mean_of(outputs) for outputs in by_name.values()])


def _layout(lead: Lead) -> dict[str, tuple[object, ...]]:
    return {
        each.name: (each.values.shape, each.field, None if each.counts is None else each.counts.tobytes())
        for each in lead.outputs
    }


def _shapes(lead: Lead) -> str:
    return ", ".join(f"'{each.name}' of the shape {each.values.shape}" for each in lead.outputs)


def _to_average(output: ModelOutput, member: str, *, is_logits: bool) -> ModelOutput:
    """A member's output, ready to be averaged.

    A classifier's scores become probabilities, since logits can differ between members that agree.
    """
    values, axis = output.values, output.class_axis
    if not np.issubdtype(values.dtype, np.inexact):
        raise HpcdlError(f"model: member {member} gives '{output.name}' as {values.dtype}, which has no mean")
    if output.rule is None:
        return output
    if is_logits and output.rule == "argmax":
        return replace(output, values=np.exp(values - np.logaddexp.reduce(values, axis=axis, keepdims=True)))
    if is_logits:
        return replace(output, values=np.exp(-np.logaddexp(0, -values)), rule=0.5)
    is_off = output.rule == "argmax" and (np.abs(values.sum(axis=axis) - 1) > _ROUNDING).any()
    if is_off or (values < 0).any() or (values > 1 + _ROUNDING).any():
        raise HpcdlError(
            f"model: member {member} gives scores for the classes of '{output.name}' that are no probabilities, and "
            "its loss does not tell that they are logits, so they have no mean. Predict with each member by itself"
        )
    return output


def _mean_of(outputs: Sequence[ModelOutput]) -> ModelOutput:
    dtype = np.result_type(*{each.values.dtype for each in outputs})
    values = np.stack([each.values for each in outputs], dtype=np.result_type(dtype, np.float64))
    with np.errstate(invalid="ignore", over="ignore"):
        mean, spread = values.mean(axis=0).astype(dtype), values.std(axis=0).astype(np.finfo(dtype).dtype)
    return replace(outputs[0], values=mean, spread=spread, normalized=None)
