"""Runs a model from some samples for one step, or for many, each of which is fed the outputs of the one before."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import read_manifest
from hpcdl.data.rollout import Rollout
from hpcdl.errors import HpcdlError
from hpcdl.spec.feedback import content_of
from hpcdl.train.predict.ragged_outputs import in_rows
from hpcdl.train.predict.trained_model import Columns, ModelOutput, TrainedModel

Arrays = dict[str, Any]
"""Fields as `Dataset.take` gives them."""


@dataclass(frozen=True)
class Lead:
    """The outputs of one step of a forecast from some samples, with its truth."""

    number: int
    """The step's number, from 0."""
    rows: int
    """How many rows later than the first step it is."""
    outputs: list[ModelOutput]
    indices: np.ndarray
    """For each start, the sample that has the step's truth, or -1."""
    arrays: Arrays
    """The fields of those samples. Rows without one hold other values."""

    def columns(self) -> Columns:
        return {name: values for output in self.outputs for name, values in output.columns().items()}


class Forecaster:
    """Runs one model on the samples of one dataset."""

    gives_spread = False

    def __init__(self, model: TrainedModel, dataset: Dataset, steps: int | None) -> None:
        """With `steps` the model is rolled out. Without, it makes one step, and any model will do."""
        self._model, self._dataset, self.steps = model, dataset, steps
        self._recipe = read_manifest(dataset.path)["recipe"]["fields"]
        self._targets = [each["field"] for each in model.targets.values()]
        self._masks = {name: dataset.masks[name] for name in self._targets if name in dataset.masks}
        self.rollout = self._plan_rollout() if steps else None
        self._feeding = dict.fromkeys(self._masks, self.rollout) if self.rollout else self._find_feeding()
        """For each masked target, the rollout that tells where its input is missing."""
        masks = [mask for each in (self.rollout, *self._feeding.values()) if each for mask in each.masks.values()]
        known = dataset.sources_of([name for name in model.fields if name in dataset.shapes])
        self.fields = [*known, *self._masks.values(), *masks, *(self.rollout.from_data if self.rollout else [])]
        """The fields that `leads` needs of a sample."""
        self._given = model.inputs if steps else known

    def leads(self, indices: np.ndarray, arrays: Arrays) -> Iterator[Lead]:
        """Yields each step of the forecasts from these samples.

        `arrays` has the `fields` of the samples to start from. Its other fields are read for later steps too.
        """
        rollout, current, later, truth = self.rollout, arrays, indices, arrays
        last_masks = self._last_masks(arrays)  # the model must not learn where later values will be missing
        can_run = np.ones(len(indices), bool)
        for number in range(self.steps or 1):
            outputs = self._model.predict({name: current[name] for name in self._given}, self._dataset.shapes)
            masked = [self._masked(each, truth, later >= 0, last_masks, can_run) for each in outputs]
            yield Lead(number, number * rollout.rows if rollout else 0, masked, np.where(can_run, later, -1), truth)
            if rollout and number + 1 != self.steps:
                normalized = self._to_feed(rollout, outputs)
                later = rollout.later(later)
                truth = self._dataset.take(np.where(later >= 0, later, indices), list(arrays))
                following, known = self._following(rollout, indices, later, truth, number + 1)
                current, can_run = rollout.advance(current | last_masks, normalized, following), can_run & known

    def without_truth(self, arrays: Arrays) -> Lead:
        """One step from samples that are not the dataset's own. `arrays` has the inputs and their masks."""
        count = len(next(iter(arrays.values())))
        shapes = self._dataset.shapes
        truth = {mask: np.zeros((count, *filter(None, shapes[mask]))) for mask in self._masks.values()}
        inputs = {name: arrays[name] for name in self._dataset.sources_of(self._model.inputs)}
        outputs = self._model.predict(inputs, shapes)
        everyone, last = np.ones(count, bool), self._last_masks(arrays | truth)
        masked = [self._masked(each, truth, ~everyone, last, everyone) for each in outputs]
        return Lead(0, 0, masked, np.full(count, -1), {})

    def _last_masks(self, arrays: Arrays) -> Arrays:
        """For each masked target, where its last input is valid. If that is filled with a number, the target tells."""
        found = {}
        for name, rollout in self._feeding.items():
            mask = self._masks[name]
            found[mask] = rollout.persistence(arrays)[mask]
            if any(isinstance(self._recipe[each].get("missing"), int | float) for each in rollout.fed):
                is_known = arrays[mask].any(axis=tuple(range(1, arrays[mask].ndim)), keepdims=True)
                found[mask] = found[mask] * np.where(is_known, arrays[mask], 1)
        return found

    def persistence(self, arrays: Arrays) -> Arrays:
        """Each target's persistence forecast: its last input in the source's units, NaN where that is missing."""
        assert self.rollout
        found = self.rollout.persistence(arrays)
        values = {name: self._model.in_source_units(name, found[name]) for name in self._targets}
        return values | {name: np.where(found[mask], values[name], np.nan) for name, mask in self._masks.items()}

    def _plan_rollout(self) -> Rollout:
        for name in (name for name in self._model.fields if name in self._dataset.ragged):
            raise HpcdlError(f"rollout: it does not go with ragged fields such as '{name}'; convert them with 'pad'")
        for name, target in self._model.targets.items():
            if target["classes"] is not None or name != target["field"]:
                what = "the scores of classes" if target["classes"] is not None else "two outputs"
                raise HpcdlError(f"rollout: the model gives {what} for '{target['field']}', which cannot be fed back")
        rollout = Rollout(self._dataset, self._model.inputs, self._targets)
        rollout.check_times()
        if self._changing(rollout):
            try:
                rollout.starts(self.steps or 1)
            except HpcdlError as error:
                raise HpcdlError(
                    f"{error}. It cannot run past the end, as the input '{self._changing(rollout)[0]}' must come from "
                    "the data: it is neither predicted, static nor a clock"
                ) from None
        return rollout

    def _find_feeding(self) -> dict[str, Rollout]:
        found = {}
        for name in (name for name in self._masks if name not in self._dataset.ragged):
            with suppress(HpcdlError):  # no input has the target's source
                found[name] = Rollout(self._dataset, self._model.inputs, [name])
        return found

    def _changing(self, rollout: Rollout) -> list[str]:
        """The inputs that only the data can give for a later time."""
        dataset = self._dataset
        known = {*dataset.static, *dataset.clocks}
        known |= {mask for name, mask in dataset.masks.items() if name in known}
        return [name for name in rollout.from_data if name not in known]

    def _following(
        self, rollout: Rollout, starts: np.ndarray, later: np.ndarray, data: Arrays, steps: int
    ) -> tuple[Arrays, np.ndarray]:
        """The inputs that are not fed back, so many steps on, and for which starts they are known."""
        dataset, has_sample = self._dataset, later >= 0
        following = {name: data[name] for name in rollout.from_data}
        for name in dataset.clocks & following.keys() if not has_sample.all() else ():
            following[name] = following[name].copy()
            following[name][~has_sample] = self._clock(name, starts[~has_sample], steps * rollout.rows)
        if changing := self._changing(rollout):
            return following, has_sample & dataset.present(changing, later.clip(0))
        return following, np.ones_like(has_sample)

    def _clock(self, name: str, starts: np.ndarray, rows: int) -> np.ndarray:
        dataset, content = self._dataset, content_of(self._recipe, name)
        first = rows + content.channels[0].shift
        times = np.stack([dataset.times(starts, first + row) for row in range(content.window or 1)], axis=1)
        if np.isnan(times).any():
            raise HpcdlError(f"rollout: the clock '{name}' cannot go on, as {dataset.path} does not tell its time step")
        values = dataset.clock(name, times).reshape(len(starts), *dataset.shapes[name])
        return self._model.normalized(name, values)

    def _to_feed(self, rollout: Rollout, outputs: Sequence[ModelOutput]) -> Arrays:
        for output in (output for output in outputs if output.normalized is None):
            rollout.check_output(output.name, output.values.shape, (0, *self._dataset.shapes[output.name]))
        return {output.name: output.normalized for output in outputs if output.normalized is not None}

    def _masked(
        self, output: ModelOutput, truth: Arrays, has_truth: np.ndarray, last: Mapping[str, np.ndarray], ran: np.ndarray
    ) -> ModelOutput:
        """Marks an output as missing where the truth is. Where there is no truth at all, it goes by the last input."""
        mask = self._masks.get(output.field or "")
        if not mask and ran.all():
            return output
        if mask and output.counts is not None:
            valid, sample = in_rows(truth[mask], output.counts) != 0, np.repeat(np.arange(len(ran)), output.counts)
            is_known = np.isin(sample, sample[valid.any(axis=tuple(range(1, valid.ndim)))])
            return replace(output, valid=valid | ~is_known.reshape(-1, *[1] * (valid.ndim - 1)))
        each = (-1, *[1] * (truth[mask].ndim - 1 if mask else output.values.ndim - 1))
        valid = np.broadcast_to(ran.reshape(each), (truth[mask] if mask else output.values).shape)
        if mask:
            is_known = has_truth & truth[mask].reshape(len(ran), -1).any(axis=1)
            valid = valid & (np.where(is_known.reshape(each), truth[mask], last.get(mask, 1)) != 0)
        return replace(output, valid=valid)
