"""The balancer, the schedule and the layout of ranks, and a pipeline in a workflow."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from hpcdl.frameworks.keras.pipeline.balance import Balancer, Costs
from hpcdl.frameworks.keras.pipeline.schedule import one_forward_one_backward
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.groups import place_groups
from tests.training import WORKFLOW, losses, write_training


def worst(costs, cuts, microbatches):
    """The slowest stage's seconds, and the largest one's bytes."""
    spans = list(itertools.pairwise([0, *cuts, len(costs.seconds)]))
    seconds = [costs.seconds[a:b].sum() + costs.cut_seconds[a] + costs.cut_seconds[b] for a, b in spans]
    held = [min(len(spans) - stage, microbatches) for stage in range(len(spans))]
    sizes = [
        costs.state_bytes[a:b].sum() + count * costs.activation_bytes[a:b].sum()
        for (a, b), count in zip(spans, held, strict=True)
    ]
    return max(seconds), max(sizes)


@pytest.mark.parametrize("seed", range(30))
def test_the_balancer_agrees_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    calls, stages, microbatches = rng.integers(7, 12), rng.integers(2, 5), rng.integers(1, 6)
    cut_seconds = np.concatenate([[0], rng.uniform(0, 0.5, calls - 1), [0]])
    cut_seconds[rng.choice(np.arange(1, calls), 2)] = np.inf
    costs = Costs(*rng.exponential(size=(3, calls)), cut_seconds)
    every = [worst(costs, cuts, microbatches) for cuts in itertools.combinations(range(1, calls), stages - 1)]
    possible = [(seconds, size) for seconds, size in every if np.isfinite(seconds)]
    least = min(size for _, size in possible)
    for memory in (np.inf, least * 1.2):
        seconds, size = worst(costs, Balancer(costs, stages, microbatches).cuts(memory), microbatches)
        assert size <= memory
        assert seconds <= 1.0101 * min(seconds for seconds, size in possible if size <= memory)
    nearest = worst(costs, Balancer(costs, stages, microbatches).cuts(least / 2), microbatches)
    assert np.isfinite(nearest[0]) and nearest[1] == pytest.approx(least)


def play(stages, microbatches):
    """The time taken if forward costs 1 and backward 2, and a message is passed only while both its ranks wait."""
    waits = []
    for stage in range(stages):
        order, own = one_forward_one_backward(stage, stages, microbatches), []
        for before, after in itertools.pairwise([None, *order, None]):
            sent = before and (before, stage, stage + (1 if before.forward else -1))
            received = after and (after, stage - (1 if after.forward else -1), stage)
            messages = {m for m in (sent, received) if m and {m[1], m[2]} <= set(range(stages))}
            own.append((messages, after and (1 if after.forward else 2)))
        waits.append(own)
    busy_until = [0] * stages
    for now in range(1000):
        waiting = [stage for stage in range(stages) if waits[stage] and busy_until[stage] <= now]
        for one, other in itertools.combinations(waiting, 2):
            passed = waits[one][0][0] & waits[other][0][0]
            waits[one][0][0].difference_update(passed)
            waits[other][0][0].difference_update(passed)
        for stage in waiting:
            if not waits[stage][0][0]:
                busy_until[stage] = now + (waits[stage].pop(0)[1] or 0)
        if not any(waits):
            return now
    raise AssertionError("deadlock")


@pytest.mark.parametrize(("stages", "microbatches"), [*itertools.product((2, 3, 4, 7), (1, 2, 3, 8))])
def test_the_schedule_needs_no_buffers_and_wastes_only_the_bubble(stages, microbatches):
    assert play(stages, microbatches) == 3 * (microbatches + stages - 1)
    for stage in range(stages):
        order = one_forward_one_backward(stage, stages, microbatches)
        assert max(np.cumsum([1 if one.forward else -1 for one in order])) == min(stages - stage, microbatches)


def with_keys(project, keys, nodes):
    write_training(project)
    project.workflow(WORKFLOW.replace("xla: false", keys).replace("{nodes: 2}", f"{{nodes: {nodes}}}"))


@pytest.mark.parametrize(
    ("keys", "nodes", "complaint"),
    [
        ("partitions: 2", 3, "need a multiple of 2 ranks, but the job has 3 ranks"),
        ("partitions: [a]\n      strategy: easgd\n      groups: 3", 4, "the job has 4 ranks for 2 stages each"),
        ("partitions: 2\n      gradient_lag: true", 2, "gradient_lag cannot be combined with partitions"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(project, keys, nodes, complaint):
    with_keys(project, keys, nodes)
    assert complaint in project.run("--dry-run", code=2)


@pytest.mark.parametrize(
    ("placed", "ranks", "keys", "groups"),
    [
        ([["a", "b"]], 4, {}, ["aa", "bb"]),
        ([["a", "b", "c", "d"]], 4, {}, ["ab", "cd"]),
        ([["a"], ["b", "c"]], 6, {"strategy": "hybrid"}, ["aa", "bbcc"]),
        ([["a"], ["b", "c", "d"]], 4, {"strategy": "hybrid"}, ["ab", "cd"]),
        ([["a", "b"], ["c"]], 8, {"groups": 2}, ["aaab", "bbcc"]),
    ],
)
def test_groups_are_made_of_whole_replicas(placed, ranks, keys, groups):
    spec = TrainSpec(**{"data": "d", "model": "m.py:f", "inputs": "x", "strategy": "easgd", "partitions": 2} | keys)
    job = SimpleNamespace(ranks=ranks, place=lambda count: placed)
    assert ["".join(group) for group in place_groups(job, spec)] == groups


@pytest.mark.slow
def test_a_workflow_trains_on_stages_and_records_the_cut(project):
    with_keys(project, "partitions: 2", 2)
    assert "1 replica of 2 stages" in project.run("--dry-run")
    project.run("fit")
    layout = json.loads((project.out("fit") / "layout.json").read_text())
    assert (layout["groups"], layout["partitions"]) == ([["n1", "n2"]], ["dense_1"])
    first, _, last = losses(project.out("fit"))
    assert last[1] < first[1]
    project.edit("partitions: 2", "partitions: [dense_1]")
    assert "Nothing to do" in project.run("fit")
