"""Chooses the values of new trials, with an Optuna study that lives in memory and is rebuilt from the trial store."""

import warnings
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from hpcdl.spec.search import BaseSearch
from hpcdl.spec.space import Axis, Point, as_key, count_points, grid_point
from hpcdl.steps.search.trial_store import Trial
from hpcdl.store.hashes import hash_value

_GUIDED_DRAWS, _DRAWS = 3, 20


class TrialSampler:
    def __init__(self, spec: BaseSearch, trials: Iterable[Trial]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._spec = spec
        self._distributions = {key: _distribution(spec.space[key]) for key in sorted(spec.space)}
        self._study = optuna.create_study(direction="maximize" if spec.goal == "max" else "minimize")
        self._open: dict[int, optuna.Trial] = {}
        self._taken: set[str] = set()
        for trial in sorted(trials, key=lambda trial: trial.trial):
            self._hold(trial.trial, trial.params)
            if trial.state != "running":
                self.learn(trial)

    def propose(self, number: int) -> Point:
        """The values for a new trial. They differ from all earlier trials', as long as the space allows."""
        point = grid_point(self._spec.space, number) if self._spec.sampler == "grid" else self._draw_new(number)
        self._hold(number, point)
        return point

    def learn(self, trial: Trial) -> None:
        """Tells Optuna how a trial has ended."""
        if not (held := self._open.pop(trial.trial, None)):
            return
        if trial.state == "complete":
            self._study.tell(held, trial.value)
            return
        if trial.value is not None:
            held.report(trial.value, trial.epochs)
        # TPE ignores failed trials and would walk into the same corner again. Pruned without a value, they rank last.
        self._study.tell(held, state=TrialState.PRUNED)

    def _hold(self, number: int, point: Point) -> None:
        self._taken.add(as_key(point))
        if self._spec.sampler == "tpe":
            self._study.enqueue_trial({key: _encode(self._spec.space[key], value) for key, value in point.items()})
            self._open[number] = self._study.ask(self._distributions)

    def _draw_new(self, number: int) -> Point:
        space, size = self._spec.space, count_points(self._spec.space)
        is_used_up = size is not None and len(self._taken) >= size
        for draw in range(_DRAWS):
            # A seed for each draw, or else a resumed search would repeat its first trials.
            seed = int(hash_value([self._spec.seed, number, draw])[:8], 16)
            point = self._draw(seed, guided=self._spec.sampler == "tpe" and draw < _GUIDED_DRAWS)
            if is_used_up or as_key(point) not in self._taken:
                return point
        left = (grid_point(space, index) for index in range(size or 0))
        return next((other for other in left if as_key(other) not in self._taken), point)

    def _draw(self, seed: int, *, guided: bool) -> Point:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            # With constant_liar, running trials count as bad, which keeps slots from all trying the same spot.
            tpe = optuna.samplers.TPESampler(seed=seed, constant_liar=True) if guided else None
        self._study.sampler = tpe or optuna.samplers.RandomSampler(seed)
        drawn = self._study.ask(self._distributions)
        self._study.tell(drawn, state=TrialState.FAIL)
        return {key: _decode(axis, drawn.params[key]) for key, axis in self._spec.space.items()}


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.choice:
        return CategoricalDistribution(range(len(axis.choice)))  # Optuna takes no lists or mappings
    if isinstance(wholes := axis.values, range):
        return IntDistribution(wholes[0], wholes[-1], step=wholes.step)
    low, high = axis.log or axis.uniform or []
    return FloatDistribution(low, high, log=bool(axis.log))


def _encode(axis: Axis, value: Any) -> Any:
    return [as_key(choice) for choice in axis.choice].index(as_key(value)) if axis.choice else value


def _decode(axis: Axis, value: Any) -> Any:
    return axis.choice[value] if axis.choice else value
