"""Pipelines on real ranks. One launch of four does all the trainings, each on some of them.

With PIPELINE_TESTS=all, every model is trained in every layout, and there are more random graphs.
"""

import itertools
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.data.feed import Feed
from hpcdl.data.sources import folder_size
from tests.data.test_staging import Staging
from tests.train.cluster_launches import cluster_launch, run_clusters
from tests.train.launches import Launch, largest_difference, mpi

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pipeline_training")]

HERE = Path(__file__).parent
ALL = os.environ.get("PIPELINE_TESTS") == "all"
MODELS = {
    "cnn": {"inputs": "image", "targets": "kind"},
    "resnet": {"inputs": "image", "targets": "y"},
    "unet": {"inputs": "image", "targets": "map"},
    "two_by_two": {"inputs": {"image": "image", "side": "side"}, "targets": {"kind": "kind", "y": "y"}, "weights": "w"},
}
LAYOUTS = {"2": (2, 2), "3": (3, 3), "4": (4, 4), "2x2": (2, 4)}
"""Partitions and ranks."""
PAIRS = [("cnn", "2"), ("unet", "3"), ("resnet", "4"), ("two_by_two", "2x2")]
PAIRS, NOISY = (list(itertools.product(MODELS, LAYOUTS)), list(MODELS)) if ALL else (PAIRS, ["cnn"])
NAMED_CUTS = {"resnet": ["b0", "add0", "b1"], "unet": ["down", "bottom", "up"]}
"""Inside residual blocks, and so that a skip passes through two stages."""
SIDE = {"inputs": "side", "targets": "y"}
MEDDLING = {"callbacks": f"{HERE / 'models.py'}:meddling", "epochs": 5}
ODD_ONES = {
    "tangled": ("tangled", 4, SIDE | {"targets": {"y": "y"}, "partitions": ["shared", "inner/second", "shared#2"]}),
    "masked": ("masked", 4, {"inputs": "tokens", "targets": "tags", "partitions": ["tags"], "microbatches": 2}),
    "callbacks": ("chain", 4, SIDE | MEDDLING | {"partitions": ["two"], "microbatches": 2}),
    "overflowing": ("overflowing", 3, SIDE | {"partitions": ["three", "end"], "microbatches": 1}),
    "subclassed": ("subclassed", 2, SIDE | {"partitions": ["norm"], "microbatches": 3, "xla": True}),
}
REFUSED = {
    "branch": ("subclassed", {"args": {"flaw": "branch"}}, "not make the same calls in training and in inference"),
    "constant": ("subclassed", {"args": {"flaw": "constant"}}, "a tensor that does not depend on the inputs"),
    "misspelt": ("chain", {"partitions": ["thre"]}, "no layer 'thre' to begin a stage with; did you mean 'three'?"),
    "first": ("chain", {"partitions": ["one"]}, "no stage can begin at 'one': it is the first layer"),
    "shared_norm": ("shared_norm", {}, "at most 1. One place is ruled out because 'norm' is used before and after"),
    "stranger": ("stranger", {"partitions": ["last"]}, "uses the variable 'strength', which the model does not know"),
    "shape": ("chain", {"inputs": "image"}, "the model does not take samples of 'image' (8, 8, 1)"),
    "ranks": ("chain", {"partitions": 3}, "3 partitions need a multiple of 3 ranks, but there are 2"),
}
ACROSS_GROUPS = {
    "downpour": ("chain", MEDDLING | {"strategy": "downpour", "callbacks": f"{HERE / 'models.py'}:between_epochs"}),
    "frozen": ("frozen_start", {"strategy": "hybrid"}),
    "local_sgd": ("frozen_start", {"strategy": "local_sgd", "period": 1, "args": {"momentum": 0.0}}),
}
"""Two groups of two stages in lockstep, which is one process with twice the batch."""
LARGE_BATCH = {"lr_scaling": {"base_batch": 4, "warmup_epochs": 1.5}, "larc": {"trust_coefficient": 0.05}}
MOMENTUM = {"args": {"optimizer": {"class_name": "SGD", "config": {"learning_rate": 0.05, "momentum": 0.5}}}}
OPTIONS = {
    "large_batch": (LARGE_BATCH | {"batch_size": {1: 8, 2: 12}}, 1e-5),
    "float16": (LARGE_BATCH | {"precision": "mixed_float16"}, 1e-3),
    "bfloat16": ({"precision": "mixed_bfloat16"}, 1e-2),
}
"""Keys that `fit` does not have, and how far the cut model may then be from the uncut one."""
RELAYED = {"hybrid": LARGE_BATCH | MOMENTUM, "easgd": MOMENTUM | {"period": 2, "elasticity": 0.6}}
SHARED_OUT = {"shared_out": ([0, 1, 1], {}), "shared_out_cut": ([0, 0, 1, 1], {"partitions": ["two"]})}
"""The node of each rank. Neither node has room for the dataset."""
SEEDS = {2: range(6), 3: range(6, 12), 4: range(12, 16)} if ALL else {3: range(7, 11)}


class Jobs(dict):
    def __init__(self, folder):
        self.folder, self.listed, self.busy = folder, [], [0] * 4

    def add(self, name, ranks, spec, action="train", copies=None, **options):
        chosen = sorted(sorted(range(4), key=self.busy.__getitem__)[:ranks])
        for rank in chosen:
            self.busy[rank] += 1
        self[name] = Launch.of(self.folder / name, spec, **options)
        if copies:
            (self.folder / name / "nodes.json").write_text(json.dumps(list(map(str, copies))))
        self.listed.append([action, str(self.folder / name), chosen])

    def run(self):
        (self.folder / "jobs.json").write_text(json.dumps(self.listed))
        result = mpi(4, "-m", "mpi4py", HERE / "driver.py", self.folder / "jobs.json")
        print(result.stdout)
        assert result.returncode == 0, result.stdout[-5000:]


def spec_of(model, keys, data):
    common = {"data": data, "seed": 3, "shuffle": False, "batch_size": 8, "epochs": 2, "xla": False}
    return common | {"model": f"{HERE / 'models.py'}:{model}"} | keys


@pytest.fixture(scope="module")
def even(make_samples):
    """Batches of one size, which are traced once."""
    return make_samples(24)


@pytest.fixture(scope="module")
def across(even, tmp_path_factory):
    folder, launches = tmp_path_factory.mktemp("across"), {}
    lockstep = SIDE | {"partitions": ["two"], "microbatches": 2, "max_staleness": 0, "batch_size": 6}
    for name, (model, keys) in ACROSS_GROUPS.items():
        spec = spec_of(model, lockstep | keys, even)
        if name == "frozen":
            launches["begun"] = cluster_launch(folder / "begun", spec | {"epochs": 1, "partitions": 2}, [2, 2])
        launches[name] = cluster_launch(
            folder / name, spec, [2, 2], launches["begun"].work if name == "frozen" else None
        )
    launches |= relayed_launches(folder, lockstep, even)
    run_clusters(list(launches.values()), folder / "log")
    return launches


def relayed_launches(folder, lockstep, data):
    launches = {}
    for strategy, keys in RELAYED.items():
        cut = spec_of("chain", lockstep | keys | {"strategy": strategy}, data)
        launches[f"{strategy}-relayed"] = cluster_launch(folder / f"{strategy}-relayed", cut | {"relays": 1}, [2, 2])
        uncut = cut | {"partitions": 1, "microbatches": None}
        launches[f"{strategy}-uncut"] = cluster_launch(folder / f"{strategy}-uncut", uncut, [2, 2])
    return launches


def add_options(jobs, data):
    for name, (keys, _) in OPTIONS.items():
        spec = spec_of("chain", SIDE | MOMENTUM | keys, data)
        jobs.add(f"{name}-uncut", 1, spec | {"accumulate": 2})
        jobs.add(name, 2, spec | {"partitions": 2 if name == "bfloat16" else ["two"], "microbatches": 2})


def add_shared_out(jobs, make_samples):
    """The val split is one shard, so one node has nothing to validate."""
    data, stage = make_samples(32, 4, shard_size="5KiB"), Staging(jobs.folder)
    stage(data, 2, "--capacity", folder_size(Path(data)) - 1)
    assert "each with its own part" in stage.line
    feeds = [Feed(open_dataset(stage.node(node)), [], node, [0, 1]) for node in range(2)]
    steps = zip(*(feed.epoch(8, shuffle=False) for feed in feeds), strict=True)
    order = [index for step in steps for share in step for index in share.indices.tolist()]
    assert sorted(order) == list(range(32)) != order
    # The ranks must find the samples in their copies.
    spec = spec_of("chain", SIDE, str(jobs.folder / "nowhere"))
    jobs.add("shared_out-fit", 1, spec | {"data": data, "order": {"train": order}}, "fit")
    for name, (nodes, keys) in SHARED_OUT.items():
        jobs.add(name, len(nodes), spec | keys, copies=map(stage.node, nodes))
    jobs.busy[0] = -100  # so that these have the rank that writes the model
    model = {"model": str(jobs["shared_out_cut"].out)}
    jobs.add("predicted", 1, model | {"data": data}, "predict")
    jobs.add("predicted_in_parts", 2, model | {"data": data}, "predict", copies=map(stage.node, range(2)))


@pytest.fixture(scope="module")
def done(even, make_samples, tmp_path_factory):
    jobs, odd = Jobs(tmp_path_factory.mktemp("pipelines")), make_samples(17, 4)

    def spec(model, keys, data=even):
        return spec_of(model, keys, data)

    for model, fields in MODELS.items():
        jobs.add(f"{model}-fit", 1, spec(model, fields), "fit")
    for model, layout in PAIRS:
        stages, ranks = LAYOUTS[layout]
        cut = {"partitions": NAMED_CUTS.get(model, stages) if stages == 4 else stages, "microbatches": 4}
        jobs.add(f"{model}-{layout}", ranks, spec(model, MODELS[model] | cut))
    for model in NOISY:
        noisy = {"args": {"noisy": True}, "partitions": 2, "microbatches": 2, "epochs": 15, "shuffle": True}
        jobs.add(f"{model}-noisy", 2, spec(model, MODELS[model] | noisy))
    for name, (model, ranks, keys) in ODD_ONES.items():
        targets = {"targets": ["y", None]} if name == "tangled" else {}
        data = odd if ALL or name == "callbacks" else even  # it has a val split, and a last batch of one
        jobs.add(f"{name}-fit", 1, spec(model, keys | targets, data), "fit")
        jobs.add(name, ranks, spec(model, keys, data))
    for name, (model, keys) in ACROSS_GROUPS.items():
        jobs.add(f"{name}-fit", 1, spec(model, SIDE | keys | {"batch_size": 12}), "fit")
    for name, (model, keys, _) in REFUSED.items():
        jobs.add(name, 2, spec(model, SIDE | {"partitions": 2} | keys))
    for ranks, seeds in SEEDS.items():
        jobs.add(f"random-{ranks}", ranks, {"seeds": list(seeds)}, "gradients")
    jobs.add("dice", 2, spec("dice", SIDE | {"partitions": ["two"], "epochs": 1}))

    add_options(jobs, even)
    add_shared_out(jobs, make_samples)

    # Each goes on from the one before, so all have the first rank.
    jobs.busy[0] = -100
    earlier = []
    for epochs, (ranks, keys) in enumerate([(2, {"partitions": ["two"]}), (3, {"partitions": 3}), (1, {})], 1):
        jobs.add(f"recut-{epochs}", ranks, spec("chain", SIDE | keys | {"epochs": epochs}), earlier=earlier[-1:])
        earlier.append(jobs[f"recut-{epochs}"].work)
    jobs.add("recut-4", 4, spec("chain", SIDE | {"partitions": ["three"], "epochs": 4}), earlier=earlier[-1:])
    jobs.add("recut-fit", 1, spec("chain", SIDE | {"epochs": 4}), "fit")
    noisy = SIDE | {"args": {"noisy": True}, "partitions": ["two"], "microbatches": 2, "checkpoint_every": 2}
    jobs.add("unbroken", 2, spec("chain", noisy))
    jobs.add("torn", 2, spec("chain", noisy), "resume_earlier", earlier=[jobs["unbroken"].work])
    jobs.add("init-fit", 1, spec("normalized", SIDE | {"args": {"adapted": True}}), "fit")
    init = SIDE | {"init": str(jobs["init-fit"].out), "seed": 4}
    jobs.add("init-cut", 2, spec("normalized", init | {"partitions": ["norm"], "microbatches": 1}))
    jobs.add("init-uncut", 2, spec("normalized", init))
    jobs.run()
    return jobs


def assert_equals_fit(launch, reference):
    assert not isinstance(launch.outcome, str), launch.outcome
    assert largest_difference(launch.weights(), reference.weights()) < 1e-5
    for name, values in reference.outcome.items():
        if name in ("loss", "val_loss") or "loss" not in name:
            assert [line[name] for line in launch.history()] == pytest.approx(values, rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize(("model", "layout"), PAIRS)
def test_a_cut_model_trains_as_fit_does(done, model, layout):
    assert_equals_fit(done[f"{model}-{layout}"], done[f"{model}-fit"])


@pytest.mark.parametrize("name", ODD_ONES)
def test_unusual_models_train_as_fit_does(done, name):
    assert_equals_fit(done[name], done[f"{name}-fit"])


@pytest.mark.parametrize("name", ACROSS_GROUPS)
def test_groups_of_pipelines_in_lockstep_train_as_fit_does(done, across, name):
    assert_equals_fit(across[name], done[f"{name}-fit"])
    assert across["frozen"].history(timing=True)[0] == across["begun"].history(timing=True)[0], "it did not resume"


def assert_trained_alike(launch, reference, tolerance):
    assert not isinstance(launch.outcome, str), launch.outcome
    assert largest_difference(launch.weights(), reference.weights()) < tolerance
    for line, expected in zip(launch.history(), reference.history(), strict=True):
        for name in ("loss", "mae", "learning_rate", "batch_size", "loss_scale"):
            assert line.get(name, 0) == pytest.approx(expected.get(name, 0), rel=10 * tolerance), name


@pytest.mark.parametrize("name", OPTIONS)
def test_large_batches_and_precision_work_as_in_an_uncut_model(done, name):
    assert_trained_alike(done[name], done[f"{name}-uncut"], OPTIONS[name][1])
    assert ("loss_scale" in done[name].history()[-1]) == (name == "float16")


@pytest.mark.parametrize("strategy", RELAYED)
def test_pipelines_behind_a_relay_train_as_uncut_groups_do(across, strategy):
    assert_trained_alike(across[f"{strategy}-relayed"], across[f"{strategy}-uncut"], 1e-5)


@pytest.mark.parametrize("name", SHARED_OUT)
def test_a_dataset_that_is_shared_out_over_nodes_trains_as_fit_does(done, name):
    assert_equals_fit(done[name], done["shared_out-fit"])


def test_a_dataset_that_is_shared_out_is_predicted_in_its_own_order(done):
    in_parts, whole = done["predicted_in_parts"], done["predicted"]
    with h5py.File(in_parts.out / "predictions.h5") as rows, h5py.File(whole.out / "predictions.h5") as wanted:
        np.testing.assert_allclose(rows["y"], wanted["y"], atol=1e-6)
        assert rows["origin/index"][:].tolist() == list(range(36))
    found, expected = (launch.record("out/results.json") for launch in (in_parts, whole))
    assert found["errors"]["y"] == pytest.approx(expected["errors"]["y"])


def test_the_unusual_cases_happened(done):
    assert len(done["callbacks"].history()) == 3
    last = done["large_batch"].history()[-1]
    assert (last["batch_size"], last["learning_rate"]) == pytest.approx((12, 0.1))
    assert done["overflowing"].history()[-1]["loss_scale"] < 2.0**127


@pytest.mark.parametrize("model", NOISY)
def test_models_with_batch_norm_and_dropout_converge(done, model):
    losses = [line["loss"] for line in done[f"{model}-noisy"].history()]
    assert np.mean(losses[-3:]) < 0.5 * losses[0]


def test_random_graphs_have_the_uncut_gradients(done):
    results = [result for ranks in SEEDS for result in done[f"random-{ranks}"].outcome]
    assert len(results) == sum(map(len, SEEDS.values()))
    assert all(difference < 1e-5 and largest > 1e-3 for difference, largest, _ in results), results
    assert sum(lent for *_, lent in results) >= 2


def test_each_variable_is_on_one_rank(done):
    launch = done["resnet-4"]
    layout = json.loads((launch.out / "layout.json").read_text())
    assert layout["partitions"] == NAMED_CUTS["resnet"]
    assert launch.outcome == [[114, 114], [84, 84], [84, 84], [92, 92]]
    assert [stage["weight_bytes"] for stage in layout["stages"]] == [4 * weights for weights, _ in launch.outcome]


def test_a_checkpoint_resumes_under_another_cut_or_none(done):
    assert_equals_fit(done["recut-4"], done["recut-fit"])
    first = done["recut-1"].history(timing=True)[0]
    assert done["recut-4"].history(timing=True)[0] == first, "it trained from the start"


def test_resuming_within_an_epoch_is_exact(done):
    assert largest_difference(done["torn"].weights(), done["unbroken"].weights()) == 0
    assert done["torn"].history() == done["unbroken"].history()
    assert done["torn"].history(timing=True)[0] == done["unbroken"].history(timing=True)[0], "it trained from the start"


@pytest.mark.parametrize("name", ["init-cut", "init-uncut"])
def test_init_reaches_every_rank_with_the_constants_of_normalization(done, name):
    assert_equals_fit(done[name], done["init-fit"])


def test_a_loss_over_the_whole_batch_is_warned_of(done):
    assert "'loss' is not a mean over samples" in done["dice"].record("out/results.json")["warnings"][0]
    assert "warnings" not in done["two_by_two-2x2"].record("out/results.json")


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_cut_is_refused_with_the_reason(done, name):
    assert REFUSED[name][2] in done[name].outcome
