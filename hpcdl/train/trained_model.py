"""A train step's model, which takes normalized fields and gives its outputs by target, in the source's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.data.normalize import Normalizer
from hpcdl.train import scores
from hpcdl.train.framework import Framework
from hpcdl.train.geometry import without_ones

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

    def columns(self) -> Columns:
        if self.rule is None:
            return {self.name: self.values}
        classes = scores.classes_of(np.moveaxis(self.values, self.class_axis, -1), self.rule)
        return {self.name: self.values, f"{self.name}_class": classes}

    def beside(self, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the truth, with any classes on the last axis. PyTorch has them on the second."""
        if self.rule != "argmax":
            return self.values.reshape(truth.shape), truth
        is_one_hot = truth.shape == self.values.shape
        truth = np.moveaxis(truth, self.class_axis, -1) if is_one_hot else truth
        return np.moveaxis(self.values, self.class_axis, -1), truth


class TrainedModel:
    def __init__(self, framework: Framework, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        self._card, self._predictor = card, framework.make_predictor(folder, card, samples)
        self.device, self.warnings = self._predictor.device, list(self._predictor.warnings)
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
                values = self.in_source_units(field, values.reshape(-1, *shape)).astype(precision)
                outputs.append(ModelOutput(name, values, field))
        return outputs

    def in_source_units(self, field: str, values: np.ndarray) -> np.ndarray:
        """By the model's own statistics, as the dataset may lack the field."""
        encoding = self._card["normalization"][field] or {}
        return Normalizer(encoding, values.shape[1:]).undo(values) if "normalize" in encoding else values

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
