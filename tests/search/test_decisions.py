"""Sampling and halving, on made-up learning curves."""

import math

import pytest

from hpcdl.spec.search import SearchSpec
from hpcdl.spec.space import as_key
from hpcdl.steps.search.halving import goes_on
from hpcdl.steps.search.sampler import TrialSampler
from hpcdl.steps.search.trial_store import Trial

LINE = {"args.x": {"uniform": [-10, 10]}}


def spec(space=LINE, **keys):
    train = {"data": "d", "model": "m.py:f", "inputs": "x", "epochs": 9}
    return SearchSpec.model_validate({"train": train, "space": space, "trials": 12} | keys)


def search(spec, score, count, *, resumed=False):
    """`score` gives None for a crash. If `resumed`, each trial is chosen by a new job."""
    trials, sampler = [], TrialSampler(spec, [])
    for number in range(count):
        sampler = TrialSampler(spec, trials) if resumed else sampler
        point = sampler.propose(number)
        value = score(point)
        trials.append(Trial(number, point, "crashed" if value is None else "complete", value))
        sampler.learn(trials[-1])
    return [trial.params for trial in trials]


def passing(spec, values):
    trials = [Trial(number, {}, "pruned", curve=[value]) for number, value in enumerate(values)]
    return [number for number, value in enumerate(values) if goes_on(spec, 1, value, trials[:number])]


def test_a_trial_passes_a_rung_if_it_is_in_the_best_third_so_far():
    assert passing(spec(), range(9)) == [0]
    assert passing(spec(goal="max"), range(9)) == list(range(9))
    assert passing(spec(), [1, 2, 9, 9, 1.5, 1.2, 1.3, 9, 1.25]) == [0, 5, 8]


def test_a_leader_that_has_diverged_since_keeps_nobody_out():
    assert not goes_on(spec(), 1, 2.0, [Trial(0, {}, "running", curve=[1.0])])
    assert goes_on(spec(), 1, 2.0, [Trial(0, {}, "nan", curve=[1.0])])


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_resuming_changes_no_choice_and_repeats_none(sampler):
    space = {**LINE, "args.y": {"log": [1e-3, 1]}, "args.z": {"choice": [[1, 2], {"a": None}]}}
    whole, resumed = (
        search(spec(space, sampler=sampler), lambda point: point["args.x"] ** 2, 14, resumed=resumed)
        for resumed in (False, True)
    )
    assert whole == resumed and len(set(map(as_key, whole))) == 14
    assert search(spec(space, sampler=sampler, seed=1), lambda point: 0.0, 1)[0] != whole[0]


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_finite_space_is_used_up_before_a_point_comes_again(sampler):
    space = {"args.x": {"int": [2, 9, 2]}, "args.y": {"choice": [1, 1.0, True]}}
    points = search(spec(space, sampler=sampler), lambda point: point["args.x"], 12)
    assert set(map(as_key, points)) == {
        as_key({"args.x": x, "args.y": y}) for x in (2, 4, 6, 8) for y in (1, 1.0, True)
    }


@pytest.mark.parametrize(("goal", "sign"), [("min", 1), ("max", -1)])
def test_tpe_closes_in_on_the_best_and_away_from_crashes(goal, sign):
    def score(point):
        return None if point["args.x"] < 0 else sign * abs(point["args.x"] - 6)

    late = [point["args.x"] for seed in range(3) for point in search(spec(goal=goal, seed=seed), score, 40)[20:]]
    # Random points would be 6.8 away on average, and half of them would crash.
    assert math.fsum(abs(x - 6) for x in late) / len(late) < 6.8 / 2
    assert sum(x < 0 for x in late) / len(late) < 0.5 / 3
