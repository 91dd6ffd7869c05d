"""Compares a model's outputs with the truth, batch by batch on each rank, and gives the scores of all ranks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import read_manifest
from hpcdl.errors import HpcdlError
from hpcdl.spec.predict import PredictSpec, ScoreWeightsSpec
from hpcdl.train import plain, scores
from hpcdl.train.comparison import Comparison, write_comparison
from hpcdl.train.geometry import Geometry
from hpcdl.train.group import Group
from hpcdl.train.score_weights import ScoreWeights, choose_weights
from hpcdl.train.trained_model import ModelOutput, TrainedModel


class Scoring:
    def __init__(self, spec: PredictSpec, model: TrainedModel, datasets: list[Dataset]) -> None:
        self._model, self._datasets, dataset = model, datasets, datasets[0]
        self.warnings: list[str] = []
        manifest = read_manifest(dataset.path)
        self.targets = {name: each["field"] for name, each in model.targets.items() if each["field"] in dataset.shapes}
        """The field of each output that the data has a truth for."""
        self.geometry = {name: Geometry(dataset.path, manifest, field) for name, field in self.targets.items()}
        self._weights = {} if spec.weights == "none" else self._choose_weights(spec)
        weights = [each.field for each in self._weights.values() if each.field]
        self.fields = [*self.targets.values(), *weights]
        """Those that `truth` and `weights` read."""
        self._sums: dict[tuple[str, str, str], Counter] = defaultdict(Counter)
        self._comparison = Comparison()

    def truth(self, name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """In the source's units."""
        field, is_class = self.targets[name], self._model.targets[name]["classes"] is not None
        return arrays[field] if is_class else self._model.in_source_units(field, arrays[field])

    def weights(
        self, name: str, dataset: Dataset, indices: np.ndarray, arrays: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        return self._weights[name].of(dataset, indices, arrays) if name in self._weights else None

    def add(self, dataset: Dataset, indices: np.ndarray, arrays: Mapping[str, np.ndarray], output: ModelOutput) -> None:
        name, rule = output.name, output.rule
        if not output.field or name not in self.targets:
            return
        values, truth = output.beside(given := self.truth(name, arrays))
        weights = self.weights(name, dataset, indices, arrays)
        if weights is not None:
            is_one_hot = rule == "argmax" and given.shape == output.values.shape
            weights = weights.mean(axis=output.class_axis) if is_one_hot else weights
            self._sums[dataset.split, "errors_unweighted", name].update(scores.tally(values, truth, rule))
        self._sums[dataset.split, "errors", name].update(scores.tally(values, truth, rule, weights))
        if rule is None:
            self._comparison.add_values(name, dataset, indices, values, truth, weights)
        else:
            self._comparison.add_classes(name, dataset, output.field, values, truth, rule, weights)

    def finish(self, group: Group, out: Path) -> dict[str, Any]:
        """On all ranks. The leader writes comparison.json, and gets the entries of results.json."""
        gathered = group.gather((dict(self._sums), self._comparison))
        if not group.leads:
            return {}
        scored = write_comparison(out, [comparison for _, comparison in gathered])

        def errors(splits: list[str]) -> dict[str, Any]:
            totals: dict[str, dict[str, Counter]] = {"errors": {}}
            for (split, key, name), tally in (each for sums, _ in gathered for each in sums.items()):
                if split in splits:
                    totals.setdefault(key, {}).setdefault(name, Counter()).update(tally)
            return plain.finite({key: {n: scores.errors(t) for n, t in of.items()} for key, of in totals.items()})

        splits = {
            each.split: {"samples": len(each), **errors([each.split]), "scores": scored.get(each.split, {})}
            for each in self._datasets
        }
        results = {"samples": sum(map(len, self._datasets)), **errors(list(splits))}
        labels = {name: each.label for name, each in self._weights.items() if name in results["errors"]}
        return results | ({"weights": labels} if labels else {}) | {"splits": splits}

    def _choose_weights(self, spec: PredictSpec) -> dict[str, ScoreWeights]:
        area = isinstance(spec.weights, ScoreWeightsSpec) and spec.weights.area
        if area and self.geometry and not any(each.named("latitude") for each in self.geometry.values()):
            raise HpcdlError(
                f"weights: area needs latitudes, and {spec.data} keeps none for {', '.join(self.targets.values())}. "
                "They come from the source's coordinates, which a field with `map` or `grid` loses"
            )
        chosen = {}
        for name, geometry in self.geometry.items():
            field = self._model.targets[name].get("weights")
            if weights := choose_weights(self._datasets[0], name, geometry, field, area, self.warnings):
                chosen[name] = weights
        return chosen
