"""Ensembles through the command line, with real ranks."""

import json
import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import hpcdl
from hpcdl.train.model_dataset import find_training_data
from hpcdl.train.outputs import read_card
from tests.clusters import wait_until
from tests.search.searches import workers, write_search
from tests.training import losses, weights

pytestmark = pytest.mark.slow

WORKFLOW = """
params: {seeds: 3, epochs: 2, nodes: 2, allowed: 0}
steps:
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x}, y: {source: y}}
      split: {train: 0.75, val: 0.25}
  fit:
    foreach: {seed: {range: $(params.seeds)}, width: [3, 5]}
    train: &training
      data: $(steps.dataset.out)
      model: model.py:build
      args: {width: $(item.width)}
      seed: $(item.seed)
      inputs: x
      targets: y
      epochs: $(params.epochs)
      batch_size: 16
      checkpoint_every: 2
      xla: false
    allow_failures: $(params.allowed)
    resources: {nodes: $(params.nodes)}
"""
PLAIN_MODEL = """
from tests.numpy_framework import Network, Sgd

def build(shapes, width):
    return Network([*shapes["x"], width, 1], Sgd(0.05))
"""
ROUNDS = """\
  learn:
    repeat:
      rounds: 2
      carry: {model: {first: null, then: $(steps.fit.out)}}
      steps:
        fit:
          foreach: {seed: [1, 2]}
          train: {data: $(steps.dataset.out), model: "model.py:build", args: {width: 3}, inputs: x, targets: y,
                  seed: $(item.seed), init: $(round.model)}
"""
GRID = "{seed: {range: $(params.seeds)}, width: [3, 5]}"


def write_ensemble(project, *more):
    write_search(project)
    project.workflow(WORKFLOW + "".join(f"  {step}\n" for step in more))


def alone(name, seed, width, keys="", step=""):
    return f"{name}: {{train: {{<<: *training, seed: {seed}, args: {{width: {width}}}{keys}}}{step}}}"


def members(project, step="fit"):
    return json.loads((project.out(step) / "results.json").read_text())["members"]


def trained(out):
    return losses(out), weights(out)


def test_six_members_on_two_slots_equal_the_same_trainings_alone_and_a_seed_adds_one(project, numpy_learner):
    pairs = [(seed, width) for seed in range(3) for width in (3, 5)]
    write_ensemble(project, *(alone(f"alone{n}", *pair) for n, pair in enumerate(pairs)))
    project.edit(GRID, "members.csv")
    table = "seed,width\n" + "".join(f"{seed},{width}\n" for seed, width in pairs)
    project.write("members.csv", table)
    assert "2 ranks, 6 members, 2 at a time" in project.run("--dry-run")
    assert "6 members" in project.run("fit")
    assert (len(workers(project)), len(set(workers(project)))) == (6, 2)
    project.run()
    out = project.out("fit")
    for number, ((seed, width), member) in enumerate(zip(pairs, members(project), strict=True)):
        assert (member["name"], member["item"]) == (f"{number:04}", {"seed": seed, "width": width})
        own, single = out / member["name"], project.out(f"alone{number}")
        assert trained(own) == trained(single)
        assert member["results"]["val_loss"] == losses(single)[-1][2]
        assert {path.name for path in own.iterdir()} == {path.name for path in single.iterdir()}
    assert len({member["results"]["val_loss"] for member in members(project)}) == 6

    before = members(project)
    project.write("members.csv", table.replace("\n", "\n7,3\n", 1))
    assert "7 members, 6 of them from before" in project.run()
    assert len(project.lines("builds")) == 6 + 6 + 1
    assert members(project)[:6] == before and members(project)[6]["item"] == {"seed": 7, "width": 3}

    project.cli("clean", project.dir, "--yes")
    commit, whole = (out.resolve().parent / "commit.json").read_text(), trained(out / "0006")
    (out / "0006" / "model.npz").write_bytes(b"")
    assert "repaired, with the same content" in project.run()
    assert trained(out / "0006") == whole
    assert json.loads((out.resolve().parent / "commit.json").read_text())["id"] == json.loads(commit)["id"]
    shutil.rmtree(out / "0002")
    (out / "results.json").unlink()
    project.run()
    assert trained(out / "0002") == trained(project.out("alone2")) and len(members(project)) == 7
    assert len(project.lines("builds")) == 6 + 6 + 1 + 2
    assert "Nothing to do" in project.run("--dry-run")
    project.assert_nothing_left()


def test_members_go_on_after_a_kill_a_time_limit_and_more_epochs_and_start_the_next(project, faults, numpy_learner):
    write_ensemble(
        project,
        "next: {foreach: {seed: [5, 6], width: [3, 5]}, train: {<<: *training, init: $(steps.fit.out)}}",
        alone("alone", 1, 5),
        alone("after", 6, 5, ", init: $(steps.fit.out)/0003"),
    )
    faults.arm("search.epoch", "freeze", trial=1, epoch=2)
    project.start("run", "w.yaml", "fit", "--set", "seeds=2", "--set", "nodes=1")
    wait_until(lambda: faults.fired("search.epoch"), "the second member's second epoch")
    wait_until(lambda: "1/4 members, 1 running" in project.cli("status", project.dir), "the status")
    project.kill_all()

    faults.arm("search.epoch", "freeze", trial=2, epoch=1)
    driver = project.start("run", project.dir)
    wait_until(lambda: faults.fired("search.epoch"), "the third member")
    frozen = project.wait_until_frozen()
    faults.arm("train.step", step=6)
    project.warn("fit", frozen)
    project.finish(driver)
    assert faults.fired("train.step")
    assert project.outcomes("fit") == ["killed", "walltime", "ok"]
    assert project.attempts("fit")[-1]["restarts"] == 1
    for item, attempt in ((1, 2), (2, 3)):
        assert "resuming after" in project.cli("logs", project.dir, "fit", "--item", item, "--attempt", attempt)
    assert len(project.lines("builds")) == 4 + 3

    assert "train.epochs changed from 2 to 3" in project.cli("run", project.dir, "--set", "epochs=3")
    assert "resuming after epoch 2" in project.cli("logs", project.dir, "fit", "--item", 0)
    assert trained(project.out("fit") / "0003") == trained(project.out("alone"))
    assert trained(project.out("next") / "0003") == trained(project.out("after"))

    project.edit("seed: [5, 6]", "seed: [5, 7]")
    output = project.cli("run", project.dir, code=1)
    assert "member 0004 (seed=7, width=3) would start from the member of that name" in output
    assert project.outcomes("next") == ["ok"]
    project.assert_nothing_left()


def test_a_failed_member_stops_no_other_and_is_all_that_runs_again(project, numpy_learner):
    write_ensemble(project)
    project.edit(GRID, "[{fate: diverge}, {fate: ok}, {fate: greedy}]\n    retries: 1\n    env: {FATE: $(item.fate)}")
    project.edit("{width: $(item.width)}\n      seed: $(item.seed)", "{width: 3}")
    project.edit("    counter.builds += 1", "    counter.builds += 1\n    fate = os.environ['FATE']", "model.py")
    output = project.run("--set", "nodes=1", code=1)
    assert "2 of 3 members failed (0000, 0002)" in output and "member 0000 (fate=diverge): " in output
    assert len(project.lines("builds")) == 2 + 1 + 2
    page = (project.dir / "report.html").read_text()
    assert "1 of 3 members have finished" in page and "<td>0001</td><td>ok</td>" in page

    project.edit(", {fate: greedy}]\n    retries: 1", "]")
    assert "1 member, 1 of them from before; 1 of 2 members failed, 1 allowed" in project.run("--set", "allowed=1")
    results = json.loads((project.out("fit") / "results.json").read_text())
    assert [member["name"] for member in results["members"]] == ["0001"]
    assert results["failed"] == [{"name": "0000", "item": {"fate": "diverge"}}]
    assert len(project.lines("builds")) == 5 + 1
    project.assert_nothing_left()


def test_members_on_two_ranks_with_models_of_their_own_from_an_earlier_step(project, numpy_learner):
    write_ensemble(
        project,
        "choose: {run: cp chosen.json $(self.out)/results.json, inputs: chosen.json}",
        alone("alone", 0, 4, step=", resources: {nodes: 2}"),
    )
    project.write("other.py", (project.folder / "model.py").read_text())
    chosen = [{"model": "model", "how": "sync"}, {"model": "other", "how": "local_sgd"}]
    project.write("chosen.json", json.dumps({"members": chosen, "width": 4}))
    project.edit(GRID, "$(steps.choose.results.members)\n    ranks: 2")
    project.edit("*training, seed: 0", "*training, model: model.py:build, strategy: sync, seed: 0")
    project.edit("model: model.py:build\n", "model: $(item.model).py:build\n")
    project.edit("seed: $(item.seed)", "strategy: $(item.how)")
    project.edit("$(item.width)", "$(steps.choose.results.width)")
    project.run()
    assert trained(project.out("fit") / "0000") == trained(project.out("alone"))
    assert json.loads((project.out("fit") / "0001/layout.json").read_text())["ranks"] == [1, 1]
    project.edit("rate=0.05", "rate=0.02", "other.py")
    assert "2 members, 1 of them from before" in project.run()


def test_a_member_starts_from_the_one_with_its_item_and_all_predict_together(project, numpy_learner):
    write_ensemble(
        project,
        "next: {foreach: {seed: [0], width: [5, 3]}, train: {<<: *training, init: $(steps.fit.out)}}",
        alone("after", 0, 5, ", init: $(steps.fit.out)/0001"),
        "score: {predict: {model: $(steps.next.out), data: $(steps.dataset.out)}}",
    )
    project.write("model.py", PLAIN_MODEL)
    project.run("--set", "seeds=1", "--set", "nodes=1")
    assert trained(project.out("next") / "0000") == trained(project.out("after"))
    with h5py.File(project.folder / "data.h5") as data, h5py.File(project.out("score") / "predictions.h5") as file:
        samples = {"x": data["x"][()][file["origin/index"][()]]}
        each = [hpcdl.load_model(project.out("next") / name).predict(samples)["y"] for name in ("0000", "0001")]
        for found in (file, hpcdl.load_model(project.out("next")).predict(samples)):
            np.testing.assert_allclose(found["y"], np.mean(each, axis=0), atol=1e-6)
            np.testing.assert_allclose(found["y_spread"], np.abs(each[0] - each[1]) / 2, atol=1e-6)


def test_in_rounds_each_member_starts_from_its_own_of_the_round_before(project, numpy_learner):
    write_search(project)
    project.write("model.py", PLAIN_MODEL)
    project.workflow(WORKFLOW.partition("  fit:")[0] + ROUNDS)
    project.run()
    for name in ("0000", "0001"):
        first, second = (project.out(f"fit.{number}") / name for number in (1, 2))
        assert json.loads((second / "model.json").read_text())["spec"]["init"] == str(first.resolve())
        assert losses(second)[0][1] < losses(first)[0][1]


def test_members_and_trials_find_their_dataset_in_a_run_that_has_moved(project, numpy_learner):
    search = "{train: {<<: *training, seed: 0, args: {}}, space: {args.width: {choice: [3]}}, sampler: grid}"
    write_ensemble(project, f"tune: {{search: {search}}}")
    project.run("--set", "seeds=1", "--set", "nodes=1")
    moved = project.dir.rename(project.folder / "moved")
    for model in (moved / "steps/fit/out/0001", moved / "steps/tune/out/best"):
        found = find_training_data(model, read_card(model))
        assert found and found.samefile(moved / "steps/dataset/out")


def test_one_models_source_named_spread_keeps_its_name(project, numpy_learner):
    write_search(project)
    with h5py.File(project.folder / "data.h5", "a") as file:
        file["level"], file["spread"] = file["x"][:, 0], file["x"][:, 1]
    project.write("model.py", PLAIN_MODEL.replace("width, 1]", "width, 2]"))
    project.workflow(
        WORKFLOW.partition("  fit:")[0].replace("{source: y}", "{source: [level, spread]}")
        + "  fit: {train: {data: $(steps.dataset.out), model: 'model.py:build', args: {width: 3},\n"
        "                inputs: x, targets: y}}\n"
        "  score: {predict: {model: $(steps.fit.out), data: $(steps.dataset.out), format: netcdf}}\n"
    )
    project.run()
    assert set(xr.load_dataset(project.out("score") / "predictions.nc").data_vars) == {"y_level", "y_spread"}
