"""Errors of predictions, added up block by block."""

import math
from collections import Counter
from typing import Any

import numpy as np

SUMS = ("values", "squares", "absolute", "labels", "right")
"""The keys of a `tally`."""


def classes_of(outputs: np.ndarray, rule: float | str) -> np.ndarray:
    return outputs.argmax(axis=-1) if rule == "argmax" else (outputs > float(rule)).astype(np.int64)


def tally(
    predicted: np.ndarray, truth: np.ndarray, rule: float | str | None, weights: np.ndarray | None = None
) -> Counter:
    """The sums from which `errors` are worked out.

    With a `rule`, `predicted` are class scores. NaN truths are left out.
    """
    if rule is None:
        known = counted(truth, weights)
        distances = distance(predicted.reshape(truth.shape)[known], truth[known])
        factors = np.ones(distances.size) if weights is None else weights[known]
        sums = {"squares": factors @ np.square(distances), "absolute": factors @ distances}
        return Counter({"values": factors.sum(), **sums})
    labels, chosen, factors = labelled(predicted, truth, rule, weights)
    return Counter({"labels": factors.sum(), "right": factors[chosen == labels].sum()})


def distance(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The absolute differences as float64, also between complex numbers."""
    return np.abs(np.subtract(predicted, truth, dtype=np.result_type(predicted, truth, np.float64)))


def counted(truth: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """A mask of where there is a truth and a weight. Elsewhere a prediction may be anything, even NaN."""
    return ~np.isnan(truth) if weights is None else ~np.isnan(truth) & (weights != 0)


def labelled(
    predicted: np.ndarray, truth: np.ndarray, rule: float | str, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The true class, the chosen one and the weight, wherever there is a true one.

    NaN, -1 and a one-hot row of zeros are none.
    """
    if rule == "argmax" and truth.shape == predicted.shape:
        truth = np.where(truth.max(axis=-1) > 0, truth.argmax(axis=-1), -1)
    chosen = classes_of(predicted, rule)
    labels = truth.reshape(chosen.shape)
    factors = np.ones(chosen.shape) if weights is None else weights.reshape(chosen.shape)
    if rule == "argmax":
        known = (labels >= 0) & (labels < predicted.shape[-1])  # any other label is an `ignore_class`
    else:
        known, labels = labels >= 0, labels > 0.5
    known &= factors != 0
    return labels[known], chosen[known], factors[known]


def iou(confusion: np.ndarray) -> list[float | None]:
    """Each class's intersection over union; None for one that is neither true nor chosen anywhere."""
    both = np.diag(confusion)
    either = confusion.sum(axis=0) + confusion.sum(axis=1) - both
    return [hits / total if total else None for hits, total in zip(both.tolist(), either.tolist(), strict=True)]


def errors(sums: Counter) -> dict[str, Any]:
    if sums["labels"]:
        return {"accuracy": sums["right"] / sums["labels"]}
    if sums["values"]:
        mean_square = sums["squares"] / sums["values"]  # negative weights can make it negative
        return {
            "rmse": math.sqrt(mean_square) if mean_square >= 0 else math.nan,
            "mae": sums["absolute"] / sums["values"],
        }
    return {}
