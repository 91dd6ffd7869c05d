"""A rollout's RMSE at each lead, beside those of persistence and of the climatology."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.rollout import Rollout
from hpcdl.train import plain
from hpcdl.train.predict import scores
from hpcdl.train.predict.climatology import Climatology
from hpcdl.train.predict.forecaster import Lead
from hpcdl.train.predict.scoring import Scoring
from hpcdl.train.predict.totals import Totals

FORECASTS = ("rmse", "persistence", "climatology")


class LeadScores:
    """The sums of weighted squares and of weights, for each forecast, target, split, lead and channel."""

    def __init__(self, scoring: Scoring, steps: int) -> None:
        self._scoring, self._steps = scoring, steps
        self._shapes = {name: (2, len(geometry.channels) or 1) for name, geometry in scoring.geometry.items()}

    def add(self, totals: Totals, dataset: Dataset, lead: Lead, persistence: Mapping[str, np.ndarray]) -> None:
        if not (rows := lead.indices >= 0).any():
            return
        arrays = {name: each[rows] for name, each in lead.arrays.items()}
        for output in (output for output in lead.outputs if output.field):
            name, key = output.name, (output.name, dataset.split, lead.number)
            truth, last = self._scoring.truth(name, arrays), persistence[name][rows]
            weights = self._scoring.weights(name, dataset, lead.indices[rows], arrays)
            model = self._squares(name, output.values[rows], truth, weights)
            unchanged = self._squares(name, last, np.where(np.isnan(last), np.nan, truth), weights)
            totals.add(("rmse", *key), model.sum(axis=0))
            totals.add(("persistence", *key), unchanged.sum(axis=0))
            totals.add(("starts", *key), model[:, 1].any(axis=1).sum())

    def errors_of(self, climatology: Climatology, dataset: Dataset, name: str) -> np.ndarray:
        """The climatology's sums for each sample, on all ranks. They do not depend on where a rollout has started."""

        def score(indices: np.ndarray, mean: np.ndarray) -> np.ndarray:
            arrays = dataset.take(indices, self._scoring.fields)
            truth = np.where(np.isnan(mean), np.nan, self._scoring.truth(name, arrays))
            return self._squares(name, mean, truth, self._scoring.weights(name, dataset, indices, arrays))

        return climatology.errors(self._shapes[name], score)

    def add_climatology(
        self, totals: Totals, dataset: Dataset, name: str, errors: np.ndarray, rollout: Rollout, starts: np.ndarray
    ) -> None:
        reached = starts
        for lead in range(self._steps):
            totals.add(("climatology", name, dataset.split, lead), errors[reached].sum(axis=0))
            reached = (later := rollout.later(reached))[later >= 0]

    def add_to_results(self, results: dict[str, Any], totals: Totals) -> list[str]:
        """Adds `leads` to the results of all splits together, and of each. Returns warnings."""
        for entry, splits in [(results, list(results["splits"])), *((of, [s]) for s, of in results["splits"].items())]:
            entry["leads"] = {name: self._describe(totals, name, splits) for name in self._shapes}
        return [
            f"the rollout is longer than the data, which has a truth for '{name}' only up to lead "
            f"{np.flatnonzero(leads['starts'])[-1] + 1} of {self._steps}; later leads are not scored"
            for name, leads in results["leads"].items()
            if 0 in leads["starts"] and any(leads["starts"])
        ]

    def _squares(self, name: str, forecast: np.ndarray, truth: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """For each sample and channel: the weighted sum of squared errors, and the sum of the weights."""
        known = scores.counted(truth, weights)
        factors = np.where(known, 1.0 if weights is None else weights, 0.0)
        squares = factors * np.square(np.where(known, scores.distance(forecast, truth), 0.0))
        by_channel = (len(truth), -1, self._shapes[name][1])
        return np.stack([each.reshape(by_channel).sum(axis=1) for each in (squares, factors)], axis=1)

    def _describe(self, totals: Totals, name: str, splits: list[str]) -> dict[str, Any]:
        def by_lead(kind: str, zero: Any) -> np.ndarray:
            leads = range(self._steps)
            return np.array([sum(totals.sum((kind, name, split, lead), zero) for split in splits) for lead in leads])

        def errors(sums: np.ndarray) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                return plain.finite(dict(zip(FORECASTS, np.sqrt(sums[..., 0] / sums[..., 1]), strict=True)))

        geometry = self._scoring.geometry[name]
        sums = np.array([by_lead(forecast, np.zeros(self._shapes[name])) for forecast in FORECASTS])
        starts = by_lead("starts", 0).astype(int).tolist()
        found = errors(sums.sum(axis=-1)) | {"starts": starts, "units": geometry.units()}
        channels = {
            channel: errors(sums[..., at]) | {"units": geometry.units(at)}
            for at, channel in enumerate(geometry.channels)
        }
        return found | ({"channels": channels} if channels else {})
