"""Compares a model's outputs with the truth, batch by batch, and gives the scores of all batches."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import read_manifest
from hpcdl.errors import HpcdlError
from hpcdl.spec.predict import PredictSpec, ScoreWeightsSpec
from hpcdl.train import plain
from hpcdl.train.predict import comparison, scores
from hpcdl.train.predict.forecaster import Arrays, Lead
from hpcdl.train.predict.geometry import Geometry
from hpcdl.train.predict.maps import describe_maps
from hpcdl.train.predict.ragged_outputs import in_rows
from hpcdl.train.predict.samples import PredictedSamples
from hpcdl.train.predict.score_weights import ScoreWeights, choose_weights
from hpcdl.train.predict.totals import Totals
from hpcdl.train.predict.trained_model import ModelOutput, TrainedModel


class Scoring:
    """The comparison of one prediction with the targets that its data has."""

    def __init__(self, spec: PredictSpec, model: TrainedModel, samples: PredictedSamples) -> None:
        self._model, self._samples, self._datasets, dataset = model, samples, samples.datasets, samples.datasets[0]
        self.warnings: list[str] = []
        manifest = read_manifest(dataset.path)
        self.targets = {name: each["field"] for name, each in model.targets.items() if each["field"] in dataset.shapes}
        """The field of each output that the data has a truth for."""
        self.geometry = {name: Geometry(dataset.path, manifest, field) for name, field in self.targets.items()}
        self._weights = {} if spec.weights == "none" else self._choose_weights(spec)
        weights = [each.field for each in self._weights.values() if each.field]
        self._masks = {field: dataset.masks[field] for field in self.targets.values() if field in dataset.masks}
        self.fields = list(dict.fromkeys([*self.targets.values(), *self._masks.values(), *weights]))
        """The fields that `truth` and `weights` read."""

    def truth(self, name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """A target's true values in the source's units, with NaN where they are missing."""
        field, is_class = self.targets[name], self._model.targets[name]["classes"] is not None
        truth = arrays[field] if is_class else self._model.in_source_units(field, arrays[field])
        return np.where(arrays[self._masks[field]], truth, np.nan) if field in self._masks else truth

    def weights(
        self, name: str, dataset: Dataset, indices: np.ndarray, arrays: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        return self._weights[name].of(dataset, indices, arrays) if name in self._weights else None

    def add(self, totals: Totals, dataset: Dataset, starts: np.ndarray, lead: Lead) -> None:
        """Adds one step of a batch to the totals.

        The errors are of the first step, the maps of the last split's first sample.
        """
        for output in (output for output in lead.outputs if output.field and output.name in self.targets):
            if not lead.number:
                self._compare(totals, dataset, starts, lead.arrays, output)
            if dataset is self._datasets[-1] and starts[0] == 0 and output.counts is None:
                self._add_maps(totals, dataset, lead, output)

    def _add_maps(self, totals: Totals, dataset: Dataset, lead: Lead, output: ModelOutput) -> None:
        """Keeps the maps of the first lead, and of the last that has a truth, if any has."""
        name, arrays = output.name, {field: array[:1] for field, array in lead.arrays.items()}
        truth, columns = self.truth(name, arrays)[0].real.astype(np.float64), output.columns()
        has_truth = lead.indices[0] >= 0 and not np.isnan(truth).all()
        if not has_truth and any(each["has_truth"] for each in totals.notes.get(("maps", name, False), [])):
            return
        predicted = columns[name if output.rule is None else f"{name}_class"][0].real.astype(np.float64)
        if predicted.size != truth.size:
            return
        predicted, truth = predicted.reshape(truth.shape), truth if has_truth else np.full(truth.shape, np.nan)
        blank = np.zeros(truth.shape, bool) if output.rule is None else (predicted < 0) | (truth < 0)
        if has_truth and (weights := self.weights(name, dataset, lead.indices[:1], arrays)) is not None:
            blank |= weights[0] == 0
        files, places = dataset.origins([0])
        about: dict[str, Any] = {"split": dataset.split, "lead": lead.number + 1}
        if dataset.time_units is not None:
            time = plain.finite(dataset.times([0], self.geometry[name].shift + lead.rows)[0])
            about["time"] = {"value": time, "units": dataset.time_units, "calendar": dataset.calendar}
        about |= {"has_truth": bool(has_truth), "classes": output.rule is not None}
        maps = describe_maps(
            name, self.geometry[name], (int(files[0]), int(places[0])), *np.where(blank, np.nan, [predicted, truth])
        )
        totals.notes["maps", name, lead.number > 0] = [each | about for each in maps]

    def _compare(
        self, totals: Totals, dataset: Dataset, indices: np.ndarray, arrays: Arrays, output: ModelOutput
    ) -> None:
        name, rule, counts, rows = output.name, output.rule, output.counts, indices
        if counts is not None:
            arrays, rows = self._in_rows(name, dataset, indices, arrays, counts), np.repeat(indices, counts)
        values, truth = output.beside(given := self.truth(name, arrays))
        weights = self.weights(name, dataset, rows, arrays)
        if weights is not None and rule == "argmax" and given.shape == output.values.shape:
            weights = weights.mean(axis=output.class_axis)  # of a one-hot target
        for key, factors in {"errors": weights, **({} if weights is None else {"errors_unweighted": None})}.items():
            tally = scores.tally(values, truth, rule, factors)
            totals.add((key, name, dataset.split), [tally[each] for each in scores.SUMS])
        if rule is not None:
            size, labelled = values.shape[-1] if rule == "argmax" else 2, scores.labelled(values, truth, rule, weights)
            comparison.add_classes(totals, name, dataset, self.targets[name], size, labelled)
        elif not np.iscomplexobj(values):
            weights = np.broadcast_to(1.0, truth.shape) if weights is None else weights
            comparison.add_values(totals, name, dataset, indices, (values, truth, weights), counts)

    def _in_rows(self, name: str, dataset: Dataset, indices: np.ndarray, arrays: Arrays, counts: np.ndarray) -> Arrays:
        """The truth and the weights of a ragged target, for samples whose predictions have these `counts`."""
        field, weights = self.targets[name], self._weights[name].field if name in self._weights else None
        for each in (each for each in (field, weights) if each and each in dataset.ragged):
            differs = (arrays[each].counts != counts) & dataset.present([field, each], indices)
            for at in np.flatnonzero(differs).tolist():
                (file,), (place,) = dataset.origins(indices[[at]])
                raise HpcdlError(
                    f"data: sample {place} of {dataset.files[file]} has {arrays[each].counts[at]} rows of '{each}', "
                    f"but the model predicts {counts[at]} rows of '{field}' from its inputs"
                )
        return {each: in_rows(arrays[each], counts) for each in (field, self._masks.get(field), weights) if each}

    def describe(self, totals: Totals) -> tuple[dict[str, Any], dict[str, Any]]:
        """The entries of results.json and of comparison.json."""

        def errors(splits: list[str]) -> dict[str, Any]:
            found: dict[str, dict[str, Any]] = {"errors": {}}
            for key, name in itertools.product(("errors", "errors_unweighted"), self.targets):
                if sums := [totals.sum((key, name, split)) for split in splits if (key, name, split) in totals]:
                    tally = Counter(dict(zip(scores.SUMS, np.sum(sums, axis=0), strict=True)))
                    found.setdefault(key, {})[name] = scores.errors(tally)
            return plain.finite(found)

        panels, scored = comparison.describe_panels(totals)
        splits = {
            each.split: {"samples": count, **errors([each.split]), "scores": scored.get(each.split, {})}
            for each, count in zip(self._datasets, self._samples.counts, strict=True)
        }
        results = {"samples": self._samples.total, **errors(list(splits))}
        labels = {name: each.label for name, each in self._weights.items() if name in results["errors"]}
        results |= ({"weights": labels} if labels else {}) | {"splits": splits}
        return results, {"panels": panels, "maps": [each for _, maps in totals.noted("maps") for each in maps]}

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
