"""comparison.json: predicted against true, in a form that is small enough to draw.

A panel shows one target, or one of its few numbers, in one split. All that it needs is kept in `Totals`.
"""

import math
from collections import defaultdict
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.train.predict import scores
from hpcdl.train.predict.totals import Key, Totals

_POINTS, _MOST_COMPONENTS, _MOST_CLASSES = 500, 8, 20


def add_values(
    totals: Totals,
    name: str,
    dataset: Dataset,
    indices: np.ndarray,
    values: tuple[np.ndarray, ...],
    counts: np.ndarray | None,
) -> None:
    """Adds a batch of a numeric target to its panels.

    `values` are the prediction, the truth and the weights. With `counts`, they have the rows of ragged samples.
    """
    size = math.prod(values[1].shape[1:])
    predicted, truth, weights = (each.reshape(len(each), size) for each in values)
    lengths = np.ones(len(indices), np.int64) if counts is None else counts
    apart = {f"{name}[{at}]": slice(at, at + 1) for at in range(size)} if 1 < size <= _MOST_COMPONENTS else {}
    samples, columns, shares = _drawn(len(dataset), 1 if apart else size)
    points = np.arange(*np.searchsorted(samples, [indices[0], indices[-1] + 1]))
    places = np.searchsorted(indices, samples[points])
    is_here = (indices[places] == samples[points]) & (lengths[places] > 0)
    points, places = points[is_here], places[is_here]
    rows = (np.cumsum(lengths) - lengths)[places] + (shares[points] * lengths[places]).astype(np.int64)
    for label, part in (apart or {name: slice(0, size)}).items():
        panel = (label, dataset.split)
        # R² over all places of a map would reward knowing the mean map, so only single numbers get one.
        has_r2 = bool(apart) or size == 1
        totals.notes["panel", *panel] = {"target": name, "has_r2": has_r2}
        for point, row in zip(points.tolist(), rows.tolist(), strict=True):
            at = row, part.start + columns[point]
            if weights[at] and np.isfinite(pair := [float(truth[at]), float(predicted[at])]).all():
                totals.notes["point", *panel, point] = pair
        if has_r2:
            _add_moments(totals, ("moments", *panel), *(each[:, part.start] for each in (predicted, truth, weights)))


def add_classes(
    totals: Totals, name: str, dataset: Dataset, field: str, size: int, labelled: tuple[np.ndarray, ...]
) -> None:
    """Adds a batch to a classifier's confusion matrix. `labelled` is from `scores.labelled`, for `size` classes."""
    if size <= _MOST_CLASSES:
        names = (dataset.normalization[field] or {}).get("classes", [])
        classes = [names[number] if number < len(names) else str(number) for number in range(size)]
        totals.notes["panel", name, dataset.split] = {"target": name, "classes": classes}
        labels, chosen, weights = labelled
        counts = [np.bincount(labels.astype(np.int64) * size + chosen, each, size**2) for each in (None, weights)]
        totals.add(("confusion", name, dataset.split), np.reshape(counts, (2, size, size)))


def describe_panels(totals: Totals) -> tuple[list[dict[str, Any]], dict[Any, dict[str, Any]]]:
    """The panels, and the R² and IoU that they show, by split and target."""
    panels = []
    found: dict[Any, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    points = defaultdict(list)
    for key, pair in sorted(totals.noted("point")):
        points[key[:2]].append(pair)
    for (label, split), about in totals.noted("panel"):
        panel: dict[str, Any] = {"target": label, "split": split}
        if "classes" in about:
            counts, weighted = totals.sum(("confusion", label, split))
            panel |= {"classes": about["classes"], "confusion": counts.astype(np.int64).tolist()}
            found[split][about["target"]]["iou"] = scores.iou(weighted)
        else:
            panel |= {"r2": _r2(totals.fractions(("moments", label, split))), "points": points[label, split]}
            if about["has_r2"]:
                target = found[split][about["target"]]
                target["r2"] = panel["r2"] if label == about["target"] else [*target.get("r2", []), panel["r2"]]
        panels.append(panel)
    return panels, found


@cache
def _drawn(samples: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Picks a panel's points. Each is a sample, a place in its row, and how far into a ragged sample that row lies."""
    rng = np.random.default_rng(0)
    places = np.sort(rng.choice(samples * size, min(samples * size, _POINTS), replace=False))
    return (*np.divmod(places, max(size, 1)), rng.random(len(places)))


def _add_moments(totals: Totals, key: Key, predicted: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> None:
    """Adds Σw, Σw·y, Σw·y² and Σw·error² for R², with extra digits, since a large mean cancels in the variance."""
    factors = weights[known := scores.counted(truth, weights)]
    if count := factors.sum():
        values = truth[known].astype(np.float64)
        mean = factors @ values / count
        sums = [count, mean, factors @ np.square(values - mean), factors @ np.square(predicted[known] - values)]
        if not np.abs(sums).max() < 1e100:
            return totals.add(key, [math.nan] * 4)
        count, mean, spread, errors = map(Fraction, sums)
        totals.add_fractions(key, [count, count * mean, spread + count * mean**2, errors])


def _r2(moments: list[Fraction] | None) -> float | None:
    if not moments or not moments[0]:
        return None
    count, first, second, errors = moments
    spread = second - first**2 / count
    return 1 - float(errors) / float(spread) if spread > count * (1e-12 * first / count) ** 2 else None
