"""PyTorch on graphs of very different sizes, against a plain loop over PyTorch Geometric's own batches."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from hpcdl import open_dataset
from hpcdl.train.task import EXIT_STOPPED
from tests.pytorch.plain import difference, weights
from tests.ragged import torch_models
from tests.train.launches import Launch, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ragged_torch")]

CODE = Path(torch_models.__file__)
COLLATES = {
    "concat": {"model": f"{CODE}:Network", "inputs": ["x", "edges", "x_batch", "weight"], "collate": "concat"},
    "pad": {"model": f"{CODE}:Padded", "inputs": ["x", "edges", "x_mask", "edges_mask"]},
}


def squares(name):
    return lambda out, batch: functional.mse_loss(out[name], batch[name])


def both(out, batch):
    return squares("force")(out, batch) + squares("energy")(out, batch)


def weighted(out, batch):
    errors = (out["force"] - batch.force).square() * batch.weight[batch.batch, None]
    return errors.mean() + (functional.cross_entropy(out["kind"], batch.kind, reduction="none") * batch.trust).mean()


LOSSES = {
    "both": ({"targets": ["force", "energy"], "loss": "mse", "metrics": "rmse"}, both),
    "accumulated": ({"targets": ["force", "energy"], "loss": "mse", "accumulate": 2}, both),
    "missing": (
        {"targets": ["holes"], "loss": "mae"},
        lambda out, batch: (out["holes"] - batch.holes)[batch.holes_mask > 0].abs().mean(),
    ),
    "weighted": (
        {"targets": ["force", "kind"], "loss": ["mse", "cross_entropy"], "weights": ["weight", "trust"]},
        weighted,
    ),
    "own_loss": (
        {"targets": ["force"], "loss": f"{CODE}:quartic"},
        lambda out, batch: torch_models.quartic(out["force"], batch.force),
    ),
}
CASES = {f"{name}_{how}": (COLLATES[how] | keys, loss) for how in COLLATES for name, (keys, loss) in LOSSES.items()}
OWN_STEP = {"model": f"{CODE}:OwnStep", "collate": "concat"}
CASES |= {f"own_{name}": (OWN_STEP | {"args": {"targets": [name]}}, squares(name)) for name in ("force", "energy")}
CASES["sharded"] = (CASES["own_force"][0] | {"shard": True}, squares("force"))
NOISY = {
    how: CASES[f"both_{how}"][0] | {"args": {"dropout": 0.3}, "shuffle": True, "checkpoint_every": 1}
    for how in COLLATES
}
OTHERS = {
    "two_means": OWN_STEP | {"args": {"targets": ["force", "energy"]}, "batch_size": 13},
    "unmasked": CASES["both_pad"][0] | {"model": f"{CODE}:Unmasked"},
    "normalizing": CASES["both_concat"][0] | {"model": f"{CODE}:Normalizing"},
    **NOISY,
}
MISTAKES = {
    "with pad, a batch has no 'x_batch'": {"collate": "pad"},
    "rollout: it does not go with ragged fields such as 'x'": {"rollout": 2},
    "'force' is ragged, and the model returned a tensor of shape (3,). With collate: concat, its first axis must": {
        "targets": {"energy": "force"}
    },
    "weights: 'trust' is ragged, and its target 'energy' is not": {"weights": "trust"},
    "in some samples 'edges' is not as long as 'force'": {"targets": ["force"], "weights": "edges"},
    "targets: 'edges' describes the rows of a batch": {"targets": ["edges"]},
}


@pytest.fixture(scope="module")
def launch(graphs, tmp_path_factory):
    common = {"data": graphs, "framework": "torch", "optimizer": {"name": "SGD", "lr": 0.05, "momentum": 0.9}}
    common |= {"batch_size": 6, "epochs": 2, "shuffle": False}
    return lambda keys, **options: Launch.of(tmp_path_factory.mktemp("launch"), common | keys, **options)


@pytest.fixture(scope="module")
def trained(launch):
    specs = {name: keys for name, (keys, _) in CASES.items()} | OTHERS
    made = {ranks: {name: launch(keys) for name, keys in specs.items()} for ranks in (1, 3)}
    made[1] |= {message: launch(CASES["both_concat"][0] | keys) for message, keys in MISTAKES.items()}
    for how, keys in NOISY.items():
        made[3][f"stopped_{how}"] = stopped = launch(keys)
        stopped.stop()
        made[3][f"resumed_{how}"] = launch(keys, earlier=[stopped.work])
    return made | {"logs": {ranks: run_together(ranks, own.values()) for ranks, own in made.items()}}


def batches(data, split):
    samples = [{name: torch.tensor(array) for name, array in sample.items()} for sample in open_dataset(data, split)]
    samples = [{name: t.float() if t.is_floating_point() else t for name, t in each.items()} for each in samples]
    return DataLoader([Data(edge_index=each.pop("edges").T, **each) for each in samples], batch_size=6)


def outputs(model, batch):
    return model(batch.x, batch.edge_index, batch.batch, batch.weight)


@pytest.mark.parametrize("name", CASES)
def test_one_and_three_ranks_equal_the_plain_loop(trained, graphs, name):
    torch.manual_seed(0)
    model = torch_models.Network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for batch in [*batches(graphs, "train")] * 2:
        optimizer.zero_grad()
        CASES[name][1](outputs(model, batch), batch).backward()
        optimizer.step()
    [held_out], one, three = batches(graphs, "val"), trained[1][name], trained[3][name]
    for each in (one, three):
        assert each.outcome == 0
        assert difference(weights(each.out), model.state_dict()) < 1e-5
        assert not [text for text in each.record("out/results.json").get("warnings", []) if "add up" in text]
    for line, other in zip(one.history(), three.history(), strict=True):
        assert line == pytest.approx(other, abs=1e-5)
    found, last = outputs(model, held_out), three.history()[-1]
    assert last["val_loss"] == pytest.approx(CASES[name][1](found, held_out).item(), abs=1e-5)
    if name.startswith("both"):
        assert last["val_force_rmse"] == pytest.approx(squares("force")(found, held_out).sqrt().item(), abs=1e-5)


@pytest.mark.parametrize(("name", "advice"), [("two_means", "use the key loss"), ("unmasked", "applies FIELD_mask")])
def test_a_loss_that_depends_on_the_ranks_gets_a_warning(trained, name, advice):
    assert difference(*(weights(trained[ranks][name].out) for ranks in (1, 3))) > 1e-4
    assert advice in " ".join(trained[3][name].record("out/results.json")["warnings"])


def test_batch_normalization_takes_a_lone_graph_of_one_node(trained):
    assert trained[3]["normalizing"].outcome == 0
    assert all(tensor.isfinite().all() for tensor in weights(trained[3]["normalizing"].out).values())


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(trained, message):
    assert message in trained[1][message].outcome


@pytest.mark.parametrize("how", COLLATES)
def test_three_ranks_that_are_stopped_go_on_bit_for_bit(trained, how):
    stopped, resumed, unbroken = (trained[3][name] for name in (f"stopped_{how}", f"resumed_{how}", how))
    assert stopped.outcome == EXIT_STOPPED and f"from {stopped.work}" in trained["logs"][3]
    assert difference(weights(resumed.out), weights(unbroken.out)) == 0
    assert resumed.history() == unbroken.history()


def test_a_killed_training_goes_on_bit_for_bit(trained, launch, faults):
    faults.arm("train.step", step=5)
    killed = launch(NOISY["concat"])
    assert killed.run(1).returncode and faults.fired("train.step")
    resumed = launch(NOISY["concat"], earlier=[killed.work])
    assert "resuming after" in run_together(1, [resumed])
    assert difference(weights(resumed.out), weights(trained[1]["concat"].out)) == 0
