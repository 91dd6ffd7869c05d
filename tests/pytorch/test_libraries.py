"""Modules of Lightning and neuraloperator, prediction, `init`, and mistakes. One start of two ranks does all."""

import json
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from hpcdl import open_dataset
from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec
from hpcdl.train.task import EXIT_STOPPED
from tests.pytorch import models, plain
from tests.pytorch.plain import CODE, own_step, spec_for
from tests.train.launches import Launch, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pytorch_libraries")]

LIGHTNING = CODE.with_name("lightning_models.py")
FNO = {"n_modes": [4, 4], "in_channels": 1, "out_channels": 1, "hidden_channels": 4, "n_layers": 2}


def mistakes(dataset, folder):
    """Each with words that its message must have."""
    torch.save(models.mlp(width=3).state_dict(), folder / "narrow.pt")
    (folder / "text.pt").write_text("no tensors")

    def mlp(**keys):
        return spec_for(dataset, "mlp", **keys)

    return [
        (spec_for(dataset, "nothing"), "nothing must return a torch.nn.Module, but returned str"),
        (mlp(args={"widht": 3}), "takes no 'widht'; did you mean 'width'?"),
        (mlp(optimizer="AdamWW"), "optimizer: torch.optim has no 'AdamWW'; did you mean 'AdamW'?"),
        (mlp(optimizer={"learning_rate": 1}), "optimizer: Adam takes no 'learning_rate'; did you mean 'lr'?"),
        (mlp(optimizer={"lr": -1}), "optimizer: Adam: Invalid learning rate"),
        (mlp(optimizer="LBFGS"), "optimizer: LBFGS"),
        (mlp(args={"outputs": 1}), "'y' has shape (3, 2), but the model returned a tensor of shape (3, 1)"),
        (mlp(targets="flag"), "'flag' has shape (3, 1), but the model returned a tensor of shape (3, 2)"),
        (mlp(targets="flag", args={"outputs": 1}, loss="cross_entropy"), "needs a score for each class"),
        (mlp(targets=["y", "flag"]), "targets: the step gives 2, but the model returned a tensor"),
        (mlp(inputs=["x", "side"]), "inputs: they do not fit Sequential.forward(input)"),
        (mlp(inputs="side"), "inputs: the model does not take samples of 'side' (2,)"),
        (mlp(weights="token_w"), "weights: a sample's weights have shape (4,), and the loss of 'y' has shape (2,)"),
        (mlp(loss=f"{CODE}:by_sample"), "by_sample must return one number"),
        (mlp(loss=f"{CODE}:largest_error", weights="w"), "weights: the loss largest_error would ignore them"),
        (mlp(loss=None), "loss: Sequential has no training_step"),
        (mlp(targets="kind", loss="cross_entropy"), "'kind' has the class 2, but the model gives scores for 2 classes"),
        (mlp(loss="binary_cross_entropy"), "binary_cross_entropy needs values from 0 to 1"),
        (spec_for(dataset, "Odd", precision="mixed_float16"), "cannot scale the loss of complex weights"),
        (
            own_step(dataset, "", targets="kind") | {"model": f"{LIGHTNING}:Unfreezing"},
            "unfreezes weights as it trains",
        ),
        (mlp(xla=True), "xla is for Keras models"),
        (mlp(init=str(folder / "narrow.pt")), "0.weight has shape (3, 5) there, and shape (8, 5) here"),
        (mlp(init=str(folder / "text.pt")), "text.pt is not a file of tensors"),
        (mlp(optimizer={"name": "SGD", "lr": 1e30}), "the loss is"),
        (mlp() | {"model": "no_such_package.models:Net"}, "no_such_package.models cannot be imported"),
        (own_step(dataset, "Forgetful"), "training_step must return the loss"),
        (spec_for(dataset, "Forgetful"), "loss: Forgetful has a training_step"),
        (spec_for(dataset, "Scheduled", loss=None, args={"schedule": "step"}), "has configure_optimizers"),
        (own_step(dataset, "") | {"model": f"{LIGHTNING}:Manual"}, "automatic_optimization is off"),
        (own_step(dataset, "") | {"model": f"{LIGHTNING}:OwnUpdate"}, "has its own optimizer_step"),
    ]


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("maps"), np.random.default_rng(0).normal(size=(20, 1, 8, 8))
    with h5py.File(folder / "maps.h5", "w") as file:
        file["x"], file["y"] = before, np.roll(before, 1, -1)
    keys = {
        "files": "maps.h5",
        "fields": {name: {"source": name} for name in "xy"},
        "split": {"train": 0.8, "val": 0.2},
    }
    (folder / "out").mkdir()
    with ThreadPoolExecutor(1) as pool:
        conversion = Conversion(base=folder, out=folder / "out", work=folder / "work", executor=pool, workers=1)
        convert(ConvertSpec.model_validate(keys), conversion)
    return str(folder / "out")


@pytest.fixture(scope="module")
def done(dataset, maps, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("libraries"), {}

    def train(name, spec, **options):
        made[name] = Launch.of(folder / name, spec, **options)
        return made[name]

    libraries = {
        "lightning": own_step(dataset, "", targets="kind") | {"model": f"{LIGHTNING}:Classifier"},
        "hooked": own_step(dataset, "", targets="kind") | {"model": f"{LIGHTNING}:Hooked"},
        "fno": spec_for(maps, "", args=FNO) | {"model": "neuralop.models:FNO"},
    }
    for name, spec in libraries.items():
        train(name, spec)
        (stopped := train(f"{name}_stopped", spec)).stop()
        train(f"{name}_resumed", spec, earlier=[stopped.work])
    train("lightning_longer", libraries["lightning"] | {"epochs": 4}, earlier=[made["lightning"].work])
    train("kelvin", spec_for(dataset, "mlp", targets="kelvin", args={"dropout": 0.5}))
    train(
        "tagger", spec_for(dataset, "Tagger", inputs="tokens", targets="tags", loss="cross_entropy", metrics="accuracy")
    )
    train("forces", spec_for(dataset, "Forces"))
    train("whole_batch", own_step(dataset, "WholeBatch", inputs=None, targets=None))
    train("early", spec_for(dataset, "mlp", optimizer={"lr": 0.5}, epochs=50, early_stopping={"patience": 2}))
    train("init", spec_for(dataset, "mlp", init=str(made["kelvin"].out), optimizer={"name": "SGD", "lr": 0}))
    for name in ("lightning", "hooked", "fno", "kelvin", "tagger", "forces", "whole_batch", "early"):
        keys = {"model": str(made[name].out), "data": maps if name == "fno" else dataset, "split": "val"}
        train(f"{name}_predicted", keys, kind="predict")
    made["mistakes"] = [
        (Launch.of(folder / str(n), spec), words) for n, (spec, words) in enumerate(mistakes(dataset, folder))
    ]
    launches = [launch for launch in made.values() if isinstance(launch, Launch)]
    made["log"] = run_together(2, [*launches, *(launch for launch, _ in made["mistakes"])])
    return made


def predictions(launch):
    assert launch.outcome == 0
    with h5py.File(launch.out / "predictions.h5") as file:
        return {name: file[name][()] for name in file if name != "origin"}, launch.record("out/results.json")


@pytest.mark.parametrize(("case", "kind"), [("lightning", "Classifier"), ("hooked", "Hooked")])
def test_a_lightning_module_ends_as_under_lightnings_own_trainer(done, dataset, case, kind):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from tests.pytorch import lightning_models

    spec = {"data": dataset, "batch_size": 10}
    loaders = [[(b["x"], b["kind"]) for b in plain.batches(spec, split, torch.float32)] for split in ("train", "val")]
    torch.manual_seed(7)
    module = getattr(lightning_models, kind)()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    environment = LightningEnvironment()  # or it would start MPI to look for one
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", plugins=[environment], **quiet)
    trainer.fit(module, *(torch.utils.data.DataLoader(batches, batch_size=None) for batches in loaders))
    assert plain.difference(plain.weights(done[case].out), module.state_dict()) <= 1e-5
    line, theirs = done[case].history()[-1], trainer.callback_metrics
    for ours, name in (
        ("val/loss",) * 2,
        ("val/accuracy",) * 2,
        ("train_loss", "train_loss_epoch"),
        ("val_seen", "seen"),
    ):
        assert line[ours] == pytest.approx(theirs[name].item(), rel=1e-5)


@pytest.mark.parametrize("name", ["lightning", "hooked", "fno"])
def test_they_resume_bit_for_bit(done, name):
    assert (done[f"{name}_stopped"].outcome, done[f"{name}_resumed"].outcome) == (EXIT_STOPPED, 0)
    assert f"from {done[f'{name}_stopped'].work}" in done["log"]
    assert plain.difference(plain.weights(done[f"{name}_resumed"].out), plain.weights(done[name].out)) == 0
    assert done[f"{name}_resumed"].history() == done[name].history()


def test_a_schedule_that_knows_the_length_makes_a_longer_training_start_again(done):
    assert f"from {done['lightning'].work}" not in done["log"] and len(done["lightning_longer"].history()) == 4


def test_an_installed_class_trains_as_in_a_plain_loop_and_predicts(done, maps):
    from neuralop.models import FNO as Operator

    torch.manual_seed(7)
    model = Operator(**FNO)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in 3 * list(plain.batches({"data": maps, "batch_size": 10}, "train", torch.float32)):
        optimizer.zero_grad()
        plain.mse(model, batch).backward()
        optimizer.step()
    expected = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    assert plain.difference(plain.weights(done["fno"].out), expected) <= 1e-5
    found, results = predictions(done["fno_predicted"])
    assert found["y"].shape == (4, 1, 8, 8)
    assert results["errors"]["y"]["rmse"] ** 2 == pytest.approx(done["fno"].history()[-1]["val_loss"], rel=1e-4)


def test_predictions_are_in_the_sources_units_and_without_dropout(done, dataset):
    model, raw = models.mlp().eval(), open_dataset(dataset, "val", raw=True)[:]
    model.load_state_dict(plain.weights(done["kelvin"].out))
    stored = open_dataset(dataset, "val")[:]["kelvin"]
    slope, offset = np.polyfit(stored[:, 0], raw["kelvin"][:, 0], 1)
    found, results = predictions(done["kelvin_predicted"])
    assert found["kelvin"][:, 0] == pytest.approx(
        model(torch.tensor(raw["x"]))[:, 0].detach().numpy() * slope + offset, abs=1e-3
    )
    assert results["device"] == "cpu"


def test_classes_are_taken_from_the_second_axis(done, dataset):
    found, results = predictions(done["tagger_predicted"])
    assert found["tags"].shape == (11, 3, 4) and (found["tags_class"] == found["tags"].argmax(1)).all()
    assert results["errors"]["tags"]["accuracy"] == pytest.approx(done["tagger"].history()[-1]["val_accuracy"])
    for name in ("lightning", "hooked"):
        found, results = predictions(done[f"{name}_predicted"])
        line = done[name].history()[-1]
        assert results["errors"]["kind"]["accuracy"] == pytest.approx(line["val/accuracy"])
        labels = torch.tensor(open_dataset(dataset, "val")[:]["kind"])
        assert plain.functional.cross_entropy(torch.tensor(found["kind"]), labels).item() == pytest.approx(
            line["val/loss"], 1e-5
        )


def test_a_model_that_differentiates_its_inputs_predicts(done):
    rmse = predictions(done["forces_predicted"])[1]["errors"]["y"]["rmse"]
    assert rmse**2 == pytest.approx(done["forces"].history()[-1]["val_loss"], rel=1e-4)


def test_steps_without_inputs_get_all_fields(done, dataset):
    errors = predictions(done["whole_batch_predicted"])[0]["output_mean"] - open_dataset(dataset, "val")[:]["y"]
    assert np.square(errors).mean() == pytest.approx(done["whole_batch"].history()[-1]["val_loss"], rel=1e-4)


def test_early_stopping_keeps_the_best_epoch(done):
    losses, results = [line["val_loss"] for line in done["early"].history()], done["early"].record("out/results.json")
    assert results["epoch"] == np.argmin(losses) + 1 == len(losses) - 2 == results["epochs_trained"] - 2
    assert predictions(done["early_predicted"])[1]["errors"]["y"]["rmse"] ** 2 == pytest.approx(min(losses), rel=1e-4)


def test_init_takes_a_train_steps_weights(done):
    assert plain.difference(plain.weights(done["init"].out), plain.weights(done["kelvin"].out)) == 0


def test_each_mistake_is_named(done):
    wrong = {words: launch.outcome for launch, words in done["mistakes"] if words not in str(launch.outcome)}
    assert not wrong, json.dumps(wrong, indent=1)
