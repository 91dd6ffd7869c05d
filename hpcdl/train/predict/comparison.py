"""comparison.json: predicted against true, in a form that is small enough to draw."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.store.atomic import write_record
from hpcdl.train.predict import scores

_POINTS, _MOST_COMPONENTS, _MOST_CLASSES = 500, 8, 20


class _Pairs:
    """Some of a target's values, the same on any number of ranks."""

    def __init__(self, target: str, samples: int, size: int) -> None:
        self.target = target
        places = np.random.default_rng(0).choice(samples * size, min(samples * size, _POINTS), replace=False)
        self._samples, self._columns = np.divmod(np.sort(places), size)
        self.points: dict[int, list[float]] = {}
        # R² over all places of a map would reward knowing the mean map, so only single numbers get one.
        self.has_r2 = size == 1
        self.count, self.mean, self.spread, self.squares = 0.0, 0.0, 0.0, 0.0

    def add(self, indices: np.ndarray, predicted: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> None:
        for point in np.flatnonzero(np.isin(self._samples, indices)).tolist():
            at = np.flatnonzero(indices == self._samples[point])[0], self._columns[point]
            if weights[at]:
                self.points[point] = [float(truth[at]), float(predicted[at])]
        if self.has_r2 and (factors := weights[known := scores.counted(truth, weights)]).sum():
            values = truth[known].astype(np.float64)
            mean, errors = np.average(values, weights=factors), factors @ np.square(predicted[known] - values)
            self._pool(factors.sum(), mean, factors @ np.square(values - mean), errors)

    def merge(self, other: "_Pairs") -> None:
        self.points |= other.points
        if other.count:
            self._pool(other.count, other.mean, other.spread, other.squares)

    def _pool(self, count: float, mean: float, spread: float, squares: float) -> None:
        shift, share = mean - self.mean, count / (self.count + count)
        self.spread += spread + shift**2 * self.count * share
        self.count, self.mean, self.squares = self.count + count, self.mean + shift * share, self.squares + squares

    @property
    def r2(self) -> float | None:
        r2 = 1 - self.squares / self.spread if self.spread > self.count * (1e-12 * self.mean) ** 2 else np.nan
        return float(r2) if np.isfinite(r2) else None

    def describe(self) -> dict[str, Any]:
        points = [pair for _, pair in sorted(self.points.items()) if np.isfinite(pair).all()]
        return {"r2": self.r2, "points": points}


class _Confusion:
    def __init__(self, target: str, size: int, names: list[str]) -> None:
        self.target = target
        self._names = [names[number] if number < len(names) else str(number) for number in range(size)]
        self.counts = np.zeros((size, size), np.int64)
        self.weighted = np.zeros((size, size))

    def add(self, labels: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
        cells = labels.astype(np.int64) * len(self.counts) + chosen
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)
        self.weighted += np.bincount(cells, weights, self.counts.size).reshape(self.counts.shape)

    def merge(self, other: "_Confusion") -> None:
        self.counts += other.counts
        self.weighted += other.weighted

    def describe(self) -> dict[str, Any]:
        return {"classes": self._names, "confusion": self.counts.tolist()}


class Comparison:
    """Each rank fills one, and the leader writes them all."""

    def __init__(self) -> None:
        self._panels: dict[tuple[str, str], Any] = {}

    def add_values(
        self,
        name: str,
        dataset: Dataset,
        indices: np.ndarray,
        predicted: np.ndarray,
        truth: np.ndarray,
        weights: np.ndarray | None,
    ) -> None:
        predicted, truth = predicted.reshape(len(indices), -1), truth.reshape(len(indices), -1)
        weights = np.broadcast_to(1.0, truth.shape) if weights is None else weights.reshape(truth.shape)
        size = truth.shape[1]
        parts = {f"{name}[{at}]": slice(at, at + 1) for at in range(size)} if 1 < size <= _MOST_COMPONENTS else {}
        for label, columns in (parts or {name: slice(None)}).items():
            if (label, dataset.split) not in self._panels:
                self._panels[label, dataset.split] = _Pairs(name, len(dataset), 1 if parts else size)
            self._panels[label, dataset.split].add(
                indices, predicted[:, columns], truth[:, columns], weights[:, columns]
            )

    def add_classes(
        self,
        name: str,
        dataset: Dataset,
        field: str,
        outputs: np.ndarray,
        truth: np.ndarray,
        rule: float | str,
        weights: np.ndarray | None,
    ) -> None:
        size = outputs.shape[-1] if rule == "argmax" else 2
        if size <= _MOST_CLASSES:
            if (name, dataset.split) not in self._panels:
                names = (dataset.normalization[field] or {}).get("classes", [])
                self._panels[name, dataset.split] = _Confusion(name, size, names)
            self._panels[name, dataset.split].add(*scores.labelled(outputs, truth, rule, weights))


def write_comparison(
    out: Path, comparisons: Iterable[Comparison], maps: list[dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Returns the R² and IoU that it shows, by split and target."""
    panels: dict[tuple[str, str], Any] = {}
    for comparison in comparisons:
        for key, panel in comparison._panels.items():
            if panels.setdefault(key, panel) is not panel:
                panels[key].merge(panel)
    described = [{"target": target, "split": split, **panel.describe()} for (target, split), panel in panels.items()]
    write_record(out / "comparison.json", {"panels": described, "maps": maps})
    found: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for (label, split), panel in panels.items():
        if isinstance(panel, _Confusion):
            found[split][panel.target]["iou"] = scores.iou(panel.weighted)
        elif panel.has_r2:
            target = found[split][panel.target]
            target["r2"] = panel.r2 if label == panel.target else [*target.get("r2", []), panel.r2]
    return found
