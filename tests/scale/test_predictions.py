"""The fit and the recommendation, on timings of made-up clusters whose true times are known."""

import math

import numpy as np
import pytest

from hpcdl.spec.base import parse_duration
from hpcdl.spec.scale import ScaleSpec
from hpcdl.spec.site import Site
from hpcdl.steps.scale.results import scale_results
from hpcdl.steps.scale.step_model import StepModel, Timings
from hpcdl.train.sizing.noise import noise_scale
from hpcdl.train.sizing.records import Measurement, NoiseScale, Seconds, StepTiming

SHARE, SAMPLES, EPOCHS = 32, 2**20, 10


def ring(nodes):
    return 0.1 * 2 * (nodes - 1) / nodes


def halving(nodes):
    """MPICH's sum of large arrays: the nodes beyond a power of two hand over all of theirs, and get all back."""
    even = 2 ** int(math.log2(nodes))
    return ring(even) + 0.2 * (even != nodes)


def tree(nodes):
    return 0.1 * math.log2(nodes)


def true_step(nodes, share, all_reduce, hidden=0.0):
    return 0.01 + 0.005 * share + max(all_reduce(nodes) - hidden * (share - 1) / (SHARE - 1), 0)


def timings(counts, all_reduce=ring, *, hidden=0.0, loading=0.0, noise=1e4, scatter=0.0, exchange=0.3, rng=None):
    def measurement(nodes, shares, more=0.0):
        own = []
        for share in shares:
            busy = (true_step(nodes, share, all_reduce, hidden) + more) * (rng.lognormal(0, 0.03) if rng else 1)
            means = {"step": max(busy, loading * share), "busy": busy, "loading": loading * share}
            seconds = {name: Seconds(mean=mean, deviation=scatter, count=20) for name, mean in means.items()}
            own.append(StepTiming(share=share, **seconds))
        ends = {"low": noise / 1.1, "high": noise * 1.1} if noise else {}
        return Measurement(
            **{"timings": own, "latency": 0, "gradient_bytes": 1, "device": "cpu", "warnings": [], "start_seconds": 30},
            **{"train_samples": SAMPLES, "validation_samples": 0},
            noise=noise and NoiseScale(estimate=noise, after_steps=0, batches=32, batch_size=SHARE, **ends),
        )

    sync = {nodes: measurement(nodes, [SHARE, 8, 1] if nodes == 1 else [SHARE, 1]) for nodes in counts}
    return Timings(sync, measurement(1, [SHARE], exchange))


def predicted(timed, queues=(), train=(), ranks_per_node=1, **keys):
    train = {"data": "d", "model": "m.py:f", "inputs": "x", "batch_size": SHARE, "epochs": EPOCHS, **dict(train)}
    spec = ScaleSpec.model_validate({"train": train, "nodes": list(timed.sync), "up_to": 4096, **keys})
    site = Site.model_validate({"name": "centre", "scheduler": "slurm", "queues": list(queues)})
    return scale_results(spec, timed, site, ranks_per_node, 0.0, [])


def by_nodes(rows):
    return {row["nodes"]: row for row in rows}


@pytest.mark.parametrize(
    "counts, all_reduce, hidden",
    [
        ([1, 2, 3], ring, 0),
        ([1, 2, 3, 4], halving, 0),
        ([1, 3, 6], ring, 0),
        ([1, 2, 4], tree, 0),
        ([1, 2, 4], ring, 0.12),
        ([1, 2, 4, 8], lambda nodes: ring(nodes) + tree(nodes) / 5, 0.05),
    ],
)
def test_exact_timings_give_the_true_step_on_more_nodes_and_with_fewer_samples(counts, all_reduce, hidden):
    model = StepModel(timings(counts, all_reduce, hidden=hidden))
    for nodes, share in ((3, 32), (4, 32), (4, 4), (1024, 32), (1024, 2)):
        assert model.step(nodes, share) == pytest.approx(true_step(nodes, share, all_reduce, hidden))


def test_slow_loading_sets_the_step_until_communication_is_slower():
    model = StepModel(timings([1, 2, 4], tree, loading=0.02))
    assert [model.step(nodes, SHARE) for nodes in (1, 4, 1024)] == pytest.approx([0.64, 0.64, 1.17])


def test_uneven_steps_make_more_nodes_wait_longer():
    model = StepModel(timings([1, 2], lambda nodes: 0.0, scatter=0.02))
    slowest = np.random.default_rng(0).normal(0, 0.02, (500, 1024)).max(axis=1).mean()
    assert model.step(1024, SHARE) - model.step(1, SHARE) == pytest.approx(slowest, rel=0.03)


def test_the_intervals_hold_the_truth_about_nine_times_in_ten():
    rng, hits = np.random.default_rng(0), []
    for _ in range(40):
        timed = timings([1, 2, 4], lambda nodes: ring(nodes) + tree(nodes) / 3, rng=rng)
        low, high = np.quantile([StepModel(timed, rng).step(256, SHARE) for _ in range(60)], [0.05, 0.95])
        hits.append(low <= 0.17 + ring(256) + tree(256) / 3 <= high)
        assert high < 2.5 * low
    assert sum(hits) >= 31


@pytest.mark.parametrize("counts", [[1, 2], [1, 2, 3]])
def test_timings_that_fit_both_a_ring_and_a_tree_predict_midway_with_an_interval_from_one_to_the_other(counts):
    rows = by_nodes(predicted(timings(counts, halving))["weak_scaling"])
    for nodes in counts:
        assert rows[nodes]["step_seconds"] == pytest.approx(true_step(nodes, SHARE, halving), rel=1e-3)
    least, most = (true_step(4096, SHARE, all_reduce) for all_reduce in (ring, tree))
    assert rows[4096]["step_seconds"] == pytest.approx((least + most) / 2, rel=1e-3)
    assert rows[4096]["step_seconds_low"] < 1.25 * least and rows[4096]["step_seconds_high"] > 0.9 * most


def test_four_nodes_rule_out_a_tree():
    row = by_nodes(predicted(timings([1, 2, 4]))["weak_scaling"])[4096]
    assert row["step_seconds_high"] < 0.5 * true_step(4096, SHARE, tree)


def test_the_batch_grows_up_to_the_noise_scale_and_needs_more_epochs():
    results = predicted(timings([1, 2, 4], noise=1024))
    rows = by_nodes(results["predictions"]["sync"])
    assert results["largest_useful_batch"] == 1024
    assert [rows[nodes]["batch_size"] for nodes in (1, 4, 32, 128, 1024, 4096)] == [32, 128, 1024, 1024, 1024, 4096]
    assert [rows[nodes]["epochs"] for nodes in (1, 4, 32, 4096)] == [10, 11, 20, 49]
    step, row = true_step(128, 8, ring), rows[128]
    walltime = 30 + 20 * SAMPLES / 1024 * step
    assert (row["step_seconds"], row["walltime_seconds"]) == pytest.approx((step, walltime), rel=1e-3)
    assert (row["node_hours"], row["efficiency"]) == pytest.approx((walltime * 128 / 3600, 0.17 / step / 4), rel=1e-3)


@pytest.mark.parametrize("timed, keys", [({"noise": None}, {}), ({}, {"max_batch_size": SHARE})])
def test_without_a_noise_scale_or_under_a_limit_the_nodes_share_the_batch(timed, keys):
    rows = by_nodes(predicted(timings([1, 2, 4], **timed), **keys)["predictions"]["sync"])
    assert {(rows[nodes]["batch_size"], rows[nodes]["epochs"]) for nodes in (1, 2, 8, 32)} == {(SHARE, EPOCHS)}
    assert max(rows) == (32 if keys else 4096)


def test_a_batch_that_the_ranks_cannot_share_evenly_is_kept_as_it_is():
    keys = {"train": {"batch_size": 190}, "ranks_per_node": 6}
    for timed, limit in ((timings([1, 2, 3]), {"max_batch_size": 190}), (timings([1, 2, 3], noise=100), {})):
        rows = by_nodes(predicted(timed, **keys, **limit)["predictions"]["sync"])
        assert {(rows[nodes]["batch_size"], rows[nodes]["epochs"]) for nodes in (1, 2, 3, 16)} == {(190, EPOCHS)}
        assert rows[3]["step_seconds"] == pytest.approx(true_step(3, 11, ring), rel=1e-3)
        assert rows[3]["efficiency"] == pytest.approx(0.17 / true_step(3, 11, ring) / 3, rel=1e-3)
    rows = by_nodes(predicted(timings([1, 2, 3]), **keys)["predictions"]["sync"])
    assert [rows[nodes]["batch_size"] for nodes in (1, 2)] == [190, 384]


def test_no_job_has_fewer_updates_than_were_made_before_the_noise_scale_was_measured():
    timed = timings([1, 2, 4], noise=SAMPLES)
    assert predicted(timed)["predictions"]["sync"][-1]["epochs"] == 12
    timed.sync[1].noise.after_steps = 200
    last = predicted(timed)["predictions"]["sync"][-1]
    assert last["epochs"] * SAMPLES / last["batch_size"] == 200


@pytest.mark.parametrize("accumulate, nodes", [(1, 4), (2, 2), (8, 1)])
def test_batch_normalization_keeps_eight_samples_in_a_forward_pass(accumulate, nodes):
    timed, keys = timings([1, 2, 4], lambda nodes: 0.0), {"max_batch_size": SHARE, "max_cost": 9}
    assert predicted(timed, **keys)["recommended"]["nodes"] == 32
    timed.sync[1].has_statistics = True
    results = predicted(timed, train={"accumulate": accumulate}, **keys)
    assert results["recommended"]["nodes"] == nodes
    assert "32 nodes would be quickest" in results["warnings"][0]


@pytest.mark.parametrize("servers, groups", [(None, 16), (9, 8), (1, 4)])
def test_hybrid_has_no_more_groups_than_servers_can_share_the_weights_or_than_were_timed(servers, groups):
    timed = timings([1, 2, 4])
    timed.sync[1].most_servers = servers
    assert predicted(timed, train={"groups": 16})["predictions"]["hybrid"][-1]["groups"] == groups


def test_the_quickest_job_within_the_cost_is_recommended():
    timed = timings([1, 2, 4], lambda nodes: ring(nodes) / 100, noise=8192)
    results = predicted(timed)
    chosen, rows = results["recommended"], by_nodes(results["predictions"]["sync"])
    assert (chosen["nodes"], chosen["batch_size"], chosen["epochs"], chosen["extrapolated"]) == (64, 2048, 13, True)
    assert rows[64]["cost_high"] < 1.5 < rows[128]["cost_high"]
    assert 1.25 < parse_duration(chosen["walltime"]) / rows[64]["walltime_seconds"] < 1.6
    assert predicted(timed, max_cost=1)["recommended"]["nodes"] == 1
    assert predicted(timings([1, 2, 4], lambda nodes: 10 * ring(nodes)))["recommended"]["nodes"] == 1


def test_the_recommended_job_fits_a_queue():
    queues = [{"name": "small", "nodes": [1, 16], "walltime": "30m"}, {"name": "large", "nodes": [512, 4096]}]
    chosen = predicted(timings([1, 2, 4], lambda nodes: ring(nodes) / 100, noise=8192), queues)["recommended"]
    assert (chosen["nodes"], chosen["walltime"], chosen["jobs"]) == (16, "30m", 3)
    results = predicted(timings([1, 2, 4]), queues[1:])
    assert results["recommended"]["nodes"] == 512
    assert "is within max_cost" in results["warnings"][0]


def test_hybrid_adds_the_exchange_and_the_leaders_broadcast():
    results = predicted(timings([1, 2, 4]), train={"strategy": "hybrid", "groups": 4}, max_cost=5)
    rows = by_nodes(results["predictions"]["hybrid"])
    assert [(rows[nodes]["groups"], rows[nodes]["batch_size"]) for nodes in (2, 4, 64)] == [(2, 32), (4, 32), (4, 512)]
    assert rows[4]["step_seconds"] == pytest.approx(0.17 + 0.3)
    assert rows[64]["step_seconds"] == pytest.approx(0.17 + 0.4 + 2 * ring(16), rel=1e-3)
    assert (results["recommended"]["strategy"], results["recommended"]["groups"]) == ("hybrid", 4)


def test_timings_that_the_fit_misses_or_that_scatter_are_warned_of():
    assert "warnings" not in predicted(timings([1, 2, 4]))
    (warning,) = predicted(timings([1, 2, 4, 8], lambda nodes: float(nodes == 8)))["warnings"]
    assert "the fit is more than 15% off" in warning
    assert "varied widely" in predicted(timings([1, 2, 4], scatter=0.1))["warnings"][-1]


def test_a_warning_that_only_several_ranks_give_is_shown_once():
    timed = timings([1, 2, 4])
    timed.sync[2].warnings = timed.sync[4].warnings = ["the loss cannot be divided"]
    assert predicted(timed)["warnings"] == ["the loss cannot be divided"]


@pytest.mark.parametrize("truth", [3, 100, 1000])
def test_the_noise_scale_of_known_gradients(truth):
    rng, hits = np.random.default_rng(truth), 0
    for _ in range(10):
        samples = rng.normal(size=(4096, 30))
        samples += 1 / math.sqrt(truth) - samples.mean(axis=0)
        estimate, low, high = noise_scale(samples.reshape(256, 16, 30).mean(axis=1)[:128], 16, 4096)
        assert truth / 1.5 < estimate < truth * 1.5
        hits += low <= truth <= high
    assert hits >= 8


def test_gradients_without_signal_or_without_noise_give_the_bounds():
    noise = np.random.default_rng(0).normal(size=(64, 30))
    assert noise_scale(noise - noise.mean(axis=0), 16, 1024)[0] == pytest.approx(1024)
    assert noise_scale(np.ones((8, 30)), 16, 1024)[0] < 1
    assert noise_scale(np.zeros((8, 30)), 16, 1024) == (1024, 1024, 1024)
