"""A train step's model, which takes normalized fields and gives its outputs by target, in the source's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.collate import SUFFIXES
from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Share
from hpcdl.data.normalize import Normalizer
from hpcdl.data.ragged import Ragged, values_of
from hpcdl.errors import HpcdlError
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.train.framework import Framework
from hpcdl.train.predict import scores
from hpcdl.train.predict.geometry import without_ones
from hpcdl.train.predict.ragged_outputs import RaggedOutputs, output_name

Columns = dict[str, Any]
"""Predictions by name: an array with a row for each sample, or a `Ragged`."""
SPREAD = "_spread"
"""The suffix after an output's name for its standard deviation over an ensemble's members."""


@dataclass(frozen=True)
class ModelOutput:
    """One output of the model, for some samples."""

    name: str
    values: np.ndarray
    field: str | None = None
    """The target that it can be compared with."""
    rule: float | str | None = None
    """How a classifier's scores give a class: "argmax", or the threshold between two classes."""
    class_axis: int = -1
    normalized: np.ndarray | None = None
    """The values as the model gave them, in the target's shape, if the target is numbers."""
    valid: np.ndarray | None = None
    """A mask in the target's shape. Outside it, `columns` has NaN, or the class -1."""
    counts: np.ndarray | None = None
    """The rows of each sample, if the output is ragged. The arrays then have these rows in the place of samples."""
    spread: np.ndarray | None = None
    """The standard deviation, if `values` are the mean of an ensemble."""

    def columns(self) -> Columns:
        counts = self.counts
        return {name: each if counts is None else Ragged(each, counts) for name, each in self._arrays().items()}

    def _arrays(self) -> dict[str, np.ndarray]:
        values, valid, classes = self.values, self.valid, None
        if self.rule is not None:
            classes = scores.classes_of(np.moveaxis(values, self.class_axis, -1), self.rule)
            if valid is not None:
                is_one_hot = self.rule == "argmax" and valid.shape == values.shape
                valid = np.asarray(valid.any(axis=self.class_axis)) if is_one_hot else valid.reshape(classes.shape)
                classes = np.where(valid, classes, -1)
                valid = np.expand_dims(valid, self.class_axis) if self.rule == "argmax" else valid
        numbers = {self.name: values} | ({} if self.spread is None else {self.name + SPREAD: self.spread})
        arrays = {name: each if valid is None else np.where(valid, each, np.nan) for name, each in numbers.items()}
        return arrays if classes is None else arrays | {f"{self.name}_class": classes}

    def beside(self, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the truth, with any classes on the last axis. PyTorch has them on the second."""
        if self.rule != "argmax":
            return self.values.reshape(truth.shape), truth
        is_one_hot = truth.shape == self.values.shape
        truth = np.moveaxis(truth, self.class_axis, -1) if is_one_hot else truth
        return np.moveaxis(self.values, self.class_axis, -1), truth


def input_fields(card: Mapping[str, Any]) -> list[str]:
    """The fields from which a model's inputs are collated. Empty for one with its own steps that takes all fields."""
    shapes = card["shapes"]
    added = {name + suffix: name for name in shapes if shapes[name][:1] == [None] for suffix in SUFFIXES.values()}
    names = (name if name in shapes else added.get(name, name) for name in field_names(card["spec"].get("inputs")))
    return list(dict.fromkeys(names))


def batch_size_of(card: Mapping[str, Any]) -> int:
    """The samples that the training's first epoch had in one call, over all ranks."""
    trained = TrainSpec.model_validate(card["spec"])
    return -(-trained.batch_sizes[1] // trained.accumulate)


def checked_fields(card: Mapping[str, Any], dataset: Dataset, label: str) -> list[str]:
    """The model's fields that the data has. Raises unless the data is as the model needs it."""
    for name in input_fields(card):
        if name not in dataset.shapes:
            raise HpcdlError(f"data: {label} lacks the field '{name}', which the model takes")
    fields = [name for name in card["normalization"] if name in dataset.shapes]
    for name in fields:
        if (name in dataset.ragged) != (card["shapes"][name][:1] == [None]):
            raise HpcdlError(f"data: '{name}' is ragged in only one of {label} and the model's training data")
        if dataset.normalization[name] != card["normalization"][name]:
            raise HpcdlError(
                f"data: '{name}' in {label} has other statistics or classes than the model was trained "
                "with. Convert these files with `like:` set to the dataset of the training"
            )
    return fields


class TrainedModel:
    """A model that has been loaded, with its card."""

    def __init__(self, framework: Framework, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        self._card, self._predictor = card, framework.make_predictor(folder, card, samples)
        self.device, self.warnings = self._predictor.device, list(self._predictor.warnings)
        self.inputs, self.fields = input_fields(card), list(card["normalization"])
        """The names of the input fields, and those of the inputs and the targets together."""
        self.targets: dict[str, dict[str, Any]] = {}
        """The targets by the name of their predictions, which is the field's unless two outputs share it."""
        for target in self._predictor.targets:
            field = target["field"]
            name = "_".join([field, *map(str, target["output"])]) if field in self.targets else field
            self.targets[name] = target
        self._ragged = RaggedOutputs(card)
        if not self.targets:
            self._ragged.probe(self._predictor.predict, samples.arrays)

    def predict(self, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[Any, ...]]) -> list[ModelOutput]:
        """Runs the model on one batch.

        `shapes` are those of the data's fields. A target that they lack has the shape that it had in training.
        """
        result = self._predictor.predict(arrays)
        if not self.targets:
            found = self._ragged.without_targets(result, arrays).items()
            return [ModelOutput(output_name(path), values_of(each), counts=_counts(each)) for path, each in found]
        outputs = []
        for name, target in self.targets.items():
            field = target["field"]
            given = self._ragged.of_target(field, result[tuple(target["output"])], arrays)
            shape = shapes.get(field, tuple(self._card["shapes"][field]))[isinstance(given, Ragged) :]
            outputs.append(replace(self._output(name, values_of(given), shape), counts=_counts(given)))
        return outputs

    def _output(self, name: str, values: np.ndarray, shape: tuple[int, ...]) -> ModelOutput:
        field, rule = self.targets[name]["field"], self.targets[name]["classes"]
        if rule != "argmax" and not self._fits(field, values.shape[1:], shape):
            return ModelOutput(name, values)
        if rule is not None:
            return ModelOutput(name, values, field, rule, self.targets[name].get("class_axis", -1))
        precision = np.result_type(values.dtype, self._card["dtypes"][field], np.float32)
        normalized = values.reshape(len(values), *shape)
        return ModelOutput(
            name, self.in_source_units(field, normalized).astype(precision), field, normalized=normalized
        )

    def in_source_units(self, field: str, values: np.ndarray) -> np.ndarray:
        """Undoes a field's normalization by the model's own statistics, as the dataset may lack the field."""
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, self._card["shapes"][field]).undo(values) if "normalize" in encoding else values

    def normalized(self, field: str, values: np.ndarray) -> np.ndarray:
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, values.shape[1:]).apply(values) if "normalize" in encoding else values

    def _fits(self, field: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        """Whether an output can be reshaped to its target. Warns unless the shapes differ only in axes of length 1.

        With other shapes, the values can be paired in only one way if one of the two is flat.
        """
        if without_ones(given) == without_ones(wanted):
            return True
        is_flat = math.prod(given) == math.prod(wanted) and 1 in map(len, map(without_ones, (given, wanted)))
        outcome = (
            "It was reshaped, with the last axis running fastest"
            if is_flat
            else "It is written as the model gave it, without undoing a normalization, and is not scored"
        )
        warning = f"the model gives the shape {given} for a sample, but its target '{field}' has {wanted}. {outcome}"
        if warning not in self.warnings:
            self.warnings.append(warning)
        return is_flat


def _counts(output: np.ndarray | Ragged) -> np.ndarray | None:
    return output.counts if isinstance(output, Ragged) else None
