"""Keras on padded sets of very different sizes."""

from pathlib import Path

import numpy as np
import pytest

from hpcdl import open_dataset
from tests.train.launches import Launch, largest_difference, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ragged_keras")]

SPEC = {"model": f"{Path(__file__).with_name('keras_models.py')}:deep_set", "inputs": ["x", "x_mask"], "xla": False}
SPEC |= {"targets": ["force", "holes", "kind", "energy"], "batch_size": 13, "epochs": 3}


@pytest.fixture(scope="module")
def trained(graphs, tmp_path_factory):
    others = {"unmasked": {"args": {"masks": False}, "epochs": 1}}
    made = {
        name: Launch.of(tmp_path_factory.mktemp("keras"), SPEC | {"data": graphs} | others.get(name, {}))
        for name in ("one", "three", *others)
    }
    run_together(1, [made["one"], made["unmasked"]])
    run_together(3, [made["three"]])
    return made


def test_one_and_three_ranks_agree(trained):
    one, three = trained["one"], trained["three"]
    assert (one.outcome, three.outcome) == (0, 0)
    assert largest_difference(one.weights(), three.weights()) < 1e-5
    for line, other in zip(one.history(), three.history(), strict=True):
        assert line == pytest.approx(other, abs=1e-5)
    assert not [text for text in three.record("out/results.json").get("warnings", []) if "GPU" not in text]


def test_padding_is_in_no_loss_and_no_metric(trained, graphs):
    weights, held_out = trained["three"].weights(), open_dataset(graphs, "val")[:]
    layers = {name: array for name, array in weights.items() if name.startswith("layers")}
    kernels = [name for name, array in layers.items() if array.shape in ((3, 8), (8, 2))]
    first, *heads = ((layers[name], layers[name[:-1] + "1"]) for name in kernels)
    hidden = np.tanh(held_out["x"].values @ first[0] + first[1])
    errors = hidden @ heads[0][0] + heads[0][1] - held_out["force"].values
    last = trained["three"].history()[-1]
    assert last["val_force_mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)
    assert last["val_force_loss"] == pytest.approx(np.square(errors).mean(), abs=1e-5)


def test_a_model_that_ignores_the_mask_gets_a_warning(trained):
    assert "changes with the amount of padding" in " ".join(trained["unmasked"].record("out/results.json")["warnings"])
