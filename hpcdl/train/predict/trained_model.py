"""A train step's model, which takes normalized fields and gives its outputs by target, in the source's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Share
from hpcdl.data.normalize import Normalizer
from hpcdl.errors import HpcdlError
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.train.framework import Framework
from hpcdl.train.predict import scores
from hpcdl.train.predict.geometry import without_ones

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelOutput:
    """One output of the model, for some samples."""

    name: str
    values: np.ndarray
    field: str | None = None
    """The target that it can be compared with."""
    rule: float | str | None = None
    """For a classifier: "argmax", or the threshold between two classes."""
    class_axis: int = -1
    normalized: np.ndarray | None = None
    """For a target of numbers: the values as the model gave them, in the target's shape."""
    valid: np.ndarray | None = None
    """In the target's shape. Elsewhere, `columns` has NaN, or the class -1."""

    def columns(self) -> Columns:
        values, valid = self.values, self.valid
        if self.rule is None:
            return {self.name: values if valid is None else np.where(valid, values, np.nan)}
        classes = scores.classes_of(np.moveaxis(values, self.class_axis, -1), self.rule)
        if valid is not None:
            is_one_hot = self.rule == "argmax" and valid.shape == values.shape
            valid = np.asarray(valid.any(axis=self.class_axis)) if is_one_hot else valid.reshape(classes.shape)
            classes = np.where(valid, classes, -1)
            values = np.where(
                np.expand_dims(valid, self.class_axis) if self.rule == "argmax" else valid, values, np.nan
            )
        return {self.name: values, f"{self.name}_class": classes}

    def beside(self, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the truth, with any classes on the last axis. PyTorch has them on the second."""
        if self.rule != "argmax":
            return self.values.reshape(truth.shape), truth
        is_one_hot = truth.shape == self.values.shape
        truth = np.moveaxis(truth, self.class_axis, -1) if is_one_hot else truth
        return np.moveaxis(self.values, self.class_axis, -1), truth


def input_fields(card: Mapping[str, Any]) -> list[str]:
    """Empty for a model with its own steps that takes all fields."""
    return field_names(card["spec"].get("inputs"))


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
        if dataset.normalization[name] != card["normalization"][name]:
            raise HpcdlError(
                f"data: '{name}' in {label} has other statistics or classes than the model was trained "
                "with. Convert these files with `like:` set to the dataset of the training"
            )
    return fields


class TrainedModel:
    def __init__(self, framework: Framework, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        self._card, self._predictor = card, framework.make_predictor(folder, card, samples)
        self.device, self.warnings = self._predictor.device, list(self._predictor.warnings)
        self.inputs, self.fields = input_fields(card), list(card["normalization"])
        """The latter are the inputs and the targets."""
        self.targets: dict[str, dict[str, Any]] = {}
        """By the name of their predictions, which is the field's unless two outputs share it."""
        for target in self._predictor.targets:
            field = target["field"]
            name = "_".join([field, *map(str, target["output"])]) if field in self.targets else field
            self.targets[name] = target

    def predict(self, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> list[ModelOutput]:
        """`shapes` are those of the data's fields. A target that they lack has the shape that it had in training."""
        result = self._predictor.predict(arrays)
        if not self.targets:
            return [ModelOutput("_".join(["output", *map(str, path)]), array) for path, array in result.items()]
        outputs = []
        for name, target in self.targets.items():
            field, rule, values = target["field"], target["classes"], result[tuple(target["output"])]
            shape = shapes.get(field, tuple(self._card["shapes"][field]))
            if rule != "argmax" and not self._fits(field, values.shape[1:], shape):
                outputs.append(ModelOutput(name, values))
            elif rule is not None:
                outputs.append(ModelOutput(name, values, field, rule, target.get("class_axis", -1)))
            else:
                precision = np.result_type(values.dtype, self._card["dtypes"][field], np.float32)
                normalized = values.reshape(-1, *shape)
                values = self.in_source_units(field, normalized).astype(precision)
                outputs.append(ModelOutput(name, values, field, normalized=normalized))
        return outputs

    def in_source_units(self, field: str, values: np.ndarray) -> np.ndarray:
        """By the model's own statistics, as the dataset may lack the field."""
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, values.shape[1:]).undo(values) if "normalize" in encoding else values

    def normalized(self, field: str, values: np.ndarray) -> np.ndarray:
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, values.shape[1:]).apply(values) if "normalize" in encoding else values

    def _fits(self, field: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        """Warns unless the shapes differ only in axes of length 1. Only a flat side leaves one way to pair values."""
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
