"""`shard` on two and three real ranks, against a plain loop and against the same ranks without it."""

import shutil

import pytest
import torch
from torch import nn

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.fsdp_units import choose_units
from hpcdl.spec.framework import misplaced_keys
from hpcdl.spec.train import TrainSpec
from hpcdl.train import checkpoint
from hpcdl.train.task import EXIT_STOPPED
from tests.pytorch import plain, sharded_models
from tests.pytorch.cases import SGD, assert_like_plain, cases
from tests.pytorch.plain import CODE, own_step, spec_for
from tests.rollout import series as rollouts
from tests.train.launches import Launch, mpi, run_together
from tests.train.test_slow_networks import ON_TWO_NODES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pytorch_sharded")]

UNITS = {"wide": True, "odd": True, "accumulated": True, "forces": ["Forces"], "ignored_labels": ["Embedding"]}
SHARED = (*UNITS, "double", "lazy", "recomputed", "larc", "rates", "schedule_plateau")


def hard(dataset, model, shard, **keys):
    return spec_for(dataset, model, shard=shard, **keys) | {"model": f"{sharded_models.__file__}:{model}"}


def like_plain(dataset):
    """For each: the spec, and the arguments of `plain.train`."""
    known = cases(dataset)
    return {name: (known[name][0] | {"shard": UNITS.get(name, ["Linear"])}, known[name][1]) for name in SHARED} | {
        "blocks": (hard(dataset, "Blocks", ["Block"], accumulate=2, clip_norm=0.5), {}),
        "complex": (hard(dataset, "spectral", ["Spectral"]), {}),
        "penalized": (hard(dataset, "Penalized", ["Penalized"], loss=None), {"loss_of": sharded_models.penalized}),
    }


def moved(dataset):
    """These stop on two ranks, and go on on three."""
    return {
        "momentum": spec_for(dataset, "mlp", optimizer=SGD, shard=["Linear"]),
        "schedule": own_step(dataset, "Scheduled", args={"schedule": "step"}, shard=["Linear"]),
        "adagrad": hard(dataset, "spectral", ["Spectral"], optimizer={"name": "Adagrad"}),
    }


def like_unsharded(dataset, series=""):
    forecast = {"model": f"{sharded_models.__file__}:Forecast", "rollout": {1: 1, 2: 2}, "val_rollout": 3}
    lightning = {"model": f"{CODE.with_name('lightning_models.py')}:Gathering", "targets": "kind"}
    worsening = {"optimizer": SGD | {"lr": 0.5}, "early_stopping": {"patience": 2}, "epochs": 9}
    return {
        "statistics": spec_for(dataset, "normalized", batch_size=8, accumulate=2),
        "dropout": spec_for(dataset, "mlp", args={"dropout": 0.3}, metrics="rmse", accumulate=4),
        "bfloat16": spec_for(dataset, "mlp", precision="mixed_bfloat16", optimizer=SGD),
        "float16": spec_for(dataset, "normalized", precision="mixed_float16", batch_size=16, loss=f"{CODE}:quartic"),
        "lightning": own_step(dataset, "Classifier", epochs=2) | lightning,
        "rollout": rollouts.spec_for("torch", series) | forecast,
        "best": spec_for(dataset, "mlp", **worsening),
    }


def refused(dataset):
    own = {"loss": None}
    return {
        "and another at the weights of": hard(dataset, "Branching", ["Linear"]),
        f"shard: a weight in {sharded_models.__file__}:": hard(dataset, "Reaching", ["Linear"]),
        "is used outside the forward method of its unit": hard(dataset, "Penalized", ["Linear"], **own),
        "Plotting is called outside training_step": hard(dataset, "Plotting", True, **own),
        "the forward pass changes the parameter weight": hard(dataset, "Clamping", True),
        "Use 'shard: [Forces]'": spec_for(dataset, "Forces", shard=["Linear"]),
        "SparseAdam cannot be combined with shard": cases(dataset)["sparse"][0] | {"shard": True},
        "Adafactor cannot update sharded weights": hard(dataset, "matrices", True, optimizer={"name": "Adafactor"}),
        "on_train_batch_end mixes sharded weights": hard(dataset, "Averaging", True, **own),
        "the weights have turned infinite": spec_for(
            dataset, "mlp", shard=True, checkpoint_every=1, optimizer={"name": "SGD", "lr": 3e38, "weight_decay": 99}
        ),
    }


@pytest.fixture(scope="module")
def trained(dataset, series, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("sharded"), {}

    def add(name, spec, after=None, stops=False):
        made[name] = Launch.of(folder / str(len(made)), spec, earlier=[made[after].work] if after else [])
        if stops:
            made[name].stop()

    sgd, best = moved(dataset)["momentum"], like_unsharded(dataset)["best"] | {"shard": ["Linear"]}
    for name, spec in moved(dataset).items():
        add(f"{name} stopped", spec, stops=True)
    add("unsharded stopped", sgd | {"shard": False}, stops=True)
    add("best begun", best | {"epochs": 3})
    add("damaged", sgd | {"epochs": 2, "checkpoint_every": 4})
    for message, spec in refused(dataset).items():
        add(message, spec)
    run_together(2, made.values())
    first = len(made)
    newest, _ = checkpoint.latest([made["damaged"].work / "checkpoints"], 2)
    shutil.copyfile(*checkpoint.files(newest)[:2])

    for name, spec in moved(dataset).items():
        add(f"{name} moved", spec, f"{name} stopped")
    add("from unsharded", sgd, "unsharded stopped")
    add("to unsharded", sgd | {"shard": False}, "momentum stopped")
    add("after damage", sgd, "damaged")
    add("best moved", best, "best begun")
    for name, (spec, _) in like_plain(dataset).items():
        add(name, spec)
    for name, spec in like_unsharded(dataset, series).items():
        add(f"{name} unsharded", spec)
        add(name, spec | {"shard": ["Linear"]})
    for name in ("dropout", "float16"):
        add(f"{name} stopped", spec := like_unsharded(dataset)[name] | {"shard": ["Linear"]}, stops=True)
        add(f"{name} resumed", spec, f"{name} stopped")
    add("init", sgd | {"init": str(made["damaged"].out), "epochs": 1, "optimizer": {"name": "SGD", "lr": 0}})
    return made | {"log": run_together(3, list(made.values())[first:])}


@pytest.mark.parametrize("name", like_plain(""))
def test_it_equals_the_plain_loop(trained, dataset, name):
    assert_like_plain(trained[name], *like_plain(dataset)[name])


@pytest.mark.parametrize("name", moved(""))
def test_it_equals_one_process_after_resuming_on_three_ranks(trained, dataset, name):
    stopped = trained[f"{name} stopped"]
    assert stopped.outcome == EXIT_STOPPED
    assert f"resuming after step 1 of epoch 1, from {stopped.work}" in trained["log"]
    assert_like_plain(trained[f"{name} moved"], moved(dataset)[name], {})


def test_it_sums_gradients_across_nodes(dataset, tmp_path):
    spec = moved(dataset)["momentum"]
    exact = Launch.of(tmp_path / "exact", spec)
    compressed = Launch.of(tmp_path / "compressed", spec | {"gradient_compression": "bfloat16"})
    result = mpi(3, "-m", "mpi4py", "-c", ON_TWO_NODES, exact.folder / "task.json", compressed.folder / "task.json")
    assert result.returncode == 0, result.stdout
    assert_like_plain(exact, spec, {})
    assert compressed.outcome == 0
    assert 1e-6 < plain.difference(plain.weights(compressed.out), plain.weights(exact.out)) < 1e-2


def test_it_resumes_between_sharded_and_unsharded(trained, dataset):
    assert f"from {trained['unsharded stopped'].work}" in trained["log"]
    assert trained["log"].count(f"from {trained['momentum stopped'].work}") == 2
    for name in ("from unsharded", "to unsharded"):
        assert_like_plain(trained[name], moved(dataset)["momentum"], {})


def test_every_rank_writes_its_own_rows(trained):
    path, saved = checkpoint.latest([trained["momentum moved"].out / "checkpoints"], 3)
    # Of 8 by 5, 8, 2 by 8 and 2 weights, and as many velocities. The last rank has no rows of the second layer.
    rows = [3 * 6 + 9, 3 * 6 + 9, 2 * 6]
    assert [file.stat().st_size for file in checkpoint.files(path)[:-2]] == [2 * 4 * count for count in rows]
    weights = plain.weights(trained["momentum moved"].out)
    assert plain.difference(weights, {name: torch.tensor(saved.arrays[f"weights/{name}"]) for name in weights}) == 0


def test_a_damaged_part_falls_back_to_the_checkpoint_before(trained, dataset):
    assert ".00001.bin does not match its checksum; looking for an earlier one" in trained["log"]
    assert f"resuming after step 3 of epoch 2, from {trained['damaged'].work}" in trained["log"]
    assert_like_plain(trained["after damage"], moved(dataset)["momentum"], {})


@pytest.mark.parametrize("name", like_unsharded(""))
def test_it_equals_the_same_ranks_without_it(trained, name):
    sharded, unsharded = trained[name], trained[f"{name} unsharded"]
    assert (sharded.outcome, unsharded.outcome) == (0, 0)
    assert plain.difference(plain.weights(sharded.out), plain.weights(unsharded.out)) <= 1e-5
    assert sharded.history() == [pytest.approx(line, rel=1e-4) for line in unsharded.history()]


def test_the_best_epoch_outlasts_a_resume_on_more_ranks(trained):
    results = trained["best moved"].record("out/results.json")
    assert results["epoch"] <= 3 < results["epochs_trained"]
    assert plain.difference(*(plain.weights(trained[name].out) for name in ("best moved", "best unsharded"))) <= 1e-5


@pytest.mark.parametrize("name", ["dropout", "float16"])
def test_a_stopped_training_goes_on_bit_for_bit(trained, name):
    assert f"from {trained[f'{name} stopped'].work}" in trained["log"]
    assert plain.difference(plain.weights(trained[f"{name} resumed"].out), plain.weights(trained[name].out)) == 0
    assert trained[f"{name} resumed"].history() == trained[name].history()


def test_init_gives_the_first_weights(trained):
    assert plain.difference(plain.weights(trained["init"].out), plain.weights(trained["damaged"].out)) == 0


def test_tied_weights_are_one_tensor_in_the_file(trained):
    weights = plain.weights(trained["odd"].out)
    assert weights["first.weight"].data_ptr() == weights["again.weight"].data_ptr()


@pytest.mark.parametrize("message", refused(""), ids=range(len(refused(""))))
def test_what_would_go_wrong_is_refused(trained, message):
    assert message in trained[message].outcome
    assert not list(trained[message].work.glob("checkpoints/*.bin")) or "Plotting" in message


def test_true_picks_the_blocks():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
        model = nn.Sequential(nn.Embedding(9000, 512), nn.TransformerEncoder(layer, 3), nn.Linear(512, 9000))
        assert list(choose_units(model, True)) == ["0", "1.layers.0", "1.layers.1", "1.layers.2", "2"]
        model[2].weight = model[0].weight
        assert list(choose_units(model, True)) == ["1.layers.0", "1.layers.1", "1.layers.2"]
        assert choose_units(sharded_models.Blocks(), True) == {}
    with pytest.raises(HpcdlError, match=r"no module of the class 'Embeding'.*Embedding"):
        choose_units(model, ["Embeding"])
    for name in ("Embedding", "ModuleList"):
        with pytest.raises(HpcdlError, match=f"no {name} can be a unit"):
            choose_units(model, [name])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "hybrid"}, "shard needs strategy sync"),
        ({"gradient_lag": True}, "cannot be combined with gradient_lag"),
        *(({"shard": value}, "a list of class names") for value in ([], "Block", 2, ["nn.Linear"])),
    ],
)
def test_keys_that_do_not_fit(keys, message):
    with pytest.raises(ValueError, match=message):
        TrainSpec.model_validate(spec_for("data", "mlp", shard=True) | keys)


def test_keras_refuses_it():
    spec = TrainSpec.model_validate({"data": "data", "model": f"{CODE}:mlp", "inputs": "x", "shard": True})
    assert "shard is for PyTorch" in dict(misplaced_keys(spec, "keras"))["shard"]
