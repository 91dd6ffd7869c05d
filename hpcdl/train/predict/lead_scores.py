"""A rollout's RMSE at each lead, beside those of persistence and of the climatology."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.rollout import Rollout
from hpcdl.train import plain
from hpcdl.train.group import Group
from hpcdl.train.predict import scores
from hpcdl.train.predict.climatology import Climatology
from hpcdl.train.predict.forecaster import Lead
from hpcdl.train.predict.scoring import Scoring

FORECASTS = ("rmse", "persistence", "climatology")


class LeadScores:
    def __init__(self, scoring: Scoring, splits: list[str], steps: int, group: Group) -> None:
        self._scoring, self._splits, self._steps, self._group = scoring, splits, steps, group
        self._channels = {name: geometry.channels for name, geometry in scoring.geometry.items()}
        self._sums = {
            name: np.zeros((len(splits), len(FORECASTS), steps, 2, len(channels) or 1))
            for name, channels in self._channels.items()
        }
        """This rank's weighted squares and weights, by split, forecast, lead and channel."""
        self._starts = {name: np.zeros((len(splits), steps)) for name in self._sums}

    def add(self, dataset: Dataset, lead: Lead, persistence: Mapping[str, np.ndarray]) -> None:
        if not (rows := lead.indices >= 0).any():
            return
        split, arrays = self._splits.index(dataset.split), {name: each[rows] for name, each in lead.arrays.items()}
        for output in (output for output in lead.outputs if output.field):
            name = output.name
            truth = self._scoring.truth(name, arrays)
            weights = self._scoring.weights(name, dataset, lead.indices[rows], arrays)
            model = self._squares(name, output.values[rows], truth, weights)
            last = persistence[name][rows]
            unchanged = self._squares(name, last, np.where(np.isnan(last), np.nan, truth), weights)
            self._sums[name][split, :2, lead.number] += model.sum(axis=0), unchanged.sum(axis=0)
            self._starts[name][split, lead.number] += model[:, 1].any(axis=1).sum()

    def add_climatology(
        self, dataset: Dataset, rollout: Rollout, starts: np.ndarray, training: Dataset, tick: Callable[[], None]
    ) -> None:
        """On all ranks. Its error at a time is the same from every start, so it is worked out once for each sample."""
        for name, sums in self._sums.items():
            by_sample = np.zeros((len(dataset), *sums.shape[-2:]))
            for indices, mean in Climatology(training, name, self._group, tick).forecasts(dataset):
                arrays = dataset.take(indices, self._scoring.fields)
                truth = np.where(np.isnan(mean), np.nan, self._scoring.truth(name, arrays))
                weights = self._scoring.weights(name, dataset, indices, arrays)
                by_sample[indices] = self._squares(name, mean, truth, weights)
            reached = starts
            for lead in range(self._steps):
                sums[self._splits.index(dataset.split), -1, lead] = by_sample[reached].sum(axis=0)
                reached = (later := rollout.later(reached))[later >= 0]

    def finish(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """On all ranks: the `leads` of all splits together, and of each."""
        sums = {name: (self._group.sum(each), self._group.sum(self._starts[name])) for name, each in self._sums.items()}

        def leads(splits: list[int]) -> dict[str, Any]:
            return {
                name: self._describe(name, squares[splits].sum(axis=0), starts[splits].sum(axis=0))
                for name, (squares, starts) in sums.items()
            }

        return leads(list(range(len(self._splits)))), {split: leads([at]) for at, split in enumerate(self._splits)}

    def _squares(self, name: str, forecast: np.ndarray, truth: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """For each sample and channel: the weighted sum of squared errors, and the sum of the weights."""
        known = scores.counted(truth, weights)
        factors = np.where(known, 1.0 if weights is None else weights, 0.0)
        squares = factors * np.square(np.where(known, forecast - truth.astype(np.float64), 0.0))
        by_channel = (len(truth), -1, len(self._channels[name]) or 1)
        return np.stack([each.reshape(by_channel).sum(axis=1) for each in (squares, factors)], axis=1)

    def _describe(self, name: str, sums: np.ndarray, starts: np.ndarray) -> dict[str, Any]:
        def errors(sums: np.ndarray) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                return plain.finite(dict(zip(FORECASTS, np.sqrt(sums[..., 0] / sums[..., 1]), strict=True)))

        geometry = self._scoring.geometry[name]
        found = errors(sums.sum(axis=-1)) | {"starts": starts.astype(int).tolist(), "units": geometry.units()}
        channels = {
            channel: errors(sums[..., at]) | {"units": geometry.units(at)}
            for at, channel in enumerate(self._channels[name])
        }
        return found | ({"channels": channels} if channels else {})


def lead_table(name: str, leads: Mapping[str, Any]) -> Iterator[str]:
    yield f"RMSE of {name}{' in ' * bool(leads['units'])}{leads['units']}"
    yield "lead       model persistence climatology  starts"
    for at, starts in enumerate(leads["starts"]):
        errors = ("-" if leads[key][at] is None else f"{leads[key][at]:.4g}" for key in FORECASTS)
        yield f"{at + 1:4}{''.join(f'{each:>12}' for each in errors)}{starts:8}"


def lead_summary(name: str, leads: Mapping[str, Any]) -> str:
    """Of the first and the last lead that has a truth."""
    scored, parts = np.flatnonzero(leads["starts"]).tolist(), []
    for at in sorted({scored[0], scored[-1]}):
        model, *others = ("none" if leads[key][at] is None else f"{leads[key][at]:.3g}" for key in FORECASTS)
        baselines = ", ".join(f"{key} {error}" for key, error in zip(FORECASTS[1:], others, strict=True))
        parts.append(f"{model} {leads['units']}".strip() + f" at lead {at + 1} ({baselines})")
    return f"RMSE of {name} {', '.join(parts)}"
