"""`hpcdl compare`, on runs of plain commands and of a small training on synthetic data."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import h5py
import pytest
from typer.testing import CliRunner

from hpcdl.cli.app import app
from tests.released.installs import RELEASED, InstalledProject, extract
from tests.training import write_numpy_training

WORKFLOW = """
params: {scale: 2, solver: {order: 1}}
steps:
  solve:
    run: bash solve.sh $(params.scale) > $(self.out)/results.json
    inputs: mesh.txt
    env: {TOKEN: $(env.TOKEN)}
"""
SOLVE = """echo "{\\"error\\": 0.$1, \\"cells\\": 7, \\"seen\\": \\"$TOKEN\\"}"\n"""
FIRST, SECOND = {"TOKEN": "first-password"}, {"TOKEN": "second-password"}


def write_solver(project):
    project.workflow(WORKFLOW)
    project.write("solve.sh", SOLVE)
    project.write("mesh.txt", "coarse")


def rows(output, part="differences"):
    found = json.loads(output)
    return {
        (row["step"], row["what"], row["name"]): [row["values"].get(dir) for dir in found["dirs"]]
        for row in found[part]
    }


def lines(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]


@pytest.mark.slow
def test_every_difference_between_two_trainings_is_named_beside_their_results(project, numpy_learner):
    write_numpy_training(project)
    project.edit("{nodes: 2}", "{nodes: 1}")
    project.edit("  score:", "  sweep: {foreach: {n: [1, 2]}, run: 'true'}\n  score:")
    project.run("--dir", "a")
    project.edit("'tanh'", "'tanh'  # another", "layers.py")
    project.edit("batch_size: 16", "batch_size: 16\n      seed: 5")
    project.edit("[1, 2]", "[2, 3]")
    project.edit("  score:", "  extra: {run: 'true'}\n  score:")
    with h5py.File(project.folder / "data.h5", "r+") as file:
        file["y"][0] = 9
    project.run("--dir", "b", "--set", "width=4")
    (project.folder / "a").rename(project.folder / "moved")

    output = project.cli("compare", "moved", "b", "--json")
    found = rows(output)
    assert len(set(found.pop(("dataset", "file", "data.h5")))) == 2
    assert len(set(found.pop(("fit", "code", "layers.py")))) == 2
    assert found == {
        (None, "param", "width"): [8, 4],
        ("fit", "key", "train.args.width"): [8, 4],
        ("fit", "key", "train.seed"): [0, 5],
        ("sweep", "item", "n=1"): [True, None],
        ("sweep", "item", "n=3"): [None, True],
        ("extra", "step", ""): [None, True],
    }
    results = [json.loads((project.folder / run / "steps/fit/out/results.json").read_text()) for run in ("moved", "b")]
    assert rows(output, "results")["fit", "result", "val_loss"] == [each["val_loss"] for each in results]

    shown = lines(project.cli("compare", "moved", "b", "--diff"))
    assert ["fit", "key train.seed", "0", "5"] in shown
    assert ["fit", "result val_loss", *(f"{each['val_loss']:.6g}" for each in results)] in shown
    assert ["-", "return width, 'tanh'"] in shown and ["+", "return width, 'tanh'", "# another"] in shown


@pytest.mark.slow
def test_hidden_values_are_told_apart_and_never_shown_also_to_a_colleague(project, monkeypatch):
    write_solver(project)
    project.run("--dir", "a", env=FIRST)
    shutil.copytree(project.folder / "a", project.folder / "same", symlinks=True)
    project.write("solve.sh", SOLVE + "# edited\n")
    project.write("mesh.txt", "fine")
    project.run("--dir", "b", "--set", "scale=3", "--set", "solver.order=\x1b[2J", env=SECOND)

    output = project.cli("compare", "a", "same", "b", "--diff")
    assert "password" not in output + project.cli("compare", "a", "b", "--json") and "\x1b" not in output
    assert ["solve", "key $(env.TOKEN)", "<hidden 1>", "<hidden 1>", "<hidden 2>"] in lines(output)
    assert ["solve", "result error", "0.2", "0.2", "0.3"] in lines(output)
    assert ["solve", "result cells", "7", "7", "7"] in lines(output)
    for name in ("param solver.order", "key $(params.scale)", "code solve.sh", "file mesh.txt"):
        assert name in output
    assert "solve.sh of a cannot be shown" in output
    assert "is known to differ" in project.cli("compare", "a", "same")

    # The tests may run as root, whom no mode stops.
    read_bytes = Path.read_bytes

    def as_colleague(path):
        if not path.stat().st_mode & 0o004:
            raise PermissionError(13, "Permission denied", str(path))
        return read_bytes(path)

    before = {path: path.lstat().st_mtime_ns for path in project.folder.rglob("*")}
    owners = rows(project.cli("compare", "a", "b", "--json"))
    monkeypatch.setattr(Path, "read_bytes", as_colleague)
    arguments = ["compare", str(project.folder / "a"), str(project.folder / "b"), "--json"]
    assert rows(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout) == owners
    assert {path: path.lstat().st_mtime_ns for path in project.folder.rglob("*")} == before
    os.chmod(next(project.folder.glob("a/steps/solve/attempts/*/task.json")), 0o600)
    assert "only their owner can read" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.mark.slow
def test_a_result_stands_beside_what_made_it_whatever_the_workflow_says_now(project):
    write_solver(project)
    project.edit("steps:", "steps:\n  later: {run: exit $(params.solver.order), after: solve}")
    project.edit("steps:", "steps:\n  last: {run: echo $(params.scale) $(steps.solve.results.cells), after: later}")
    project.run("--dir", "a", "--set", "solver.order=0", env=FIRST)
    shutil.copytree(project.folder / "a", project.folder / "b", symlinks=True)
    project.run("--dir", "b", "--set", "scale=9", "--keep", "solve", env=FIRST, code=1)

    output = project.cli("compare", "a", "b", "--json")
    assert rows(output) == {
        (None, "param", "scale"): [2, 9],
        (None, "param", "solver.order"): [0, 1],
        ("later", "key", "$(params.solver.order)"): [0, 1],
        ("last", "key", "$(params.scale)"): [2, 9],
    }
    assert rows(output, "results")["later", "state", ""] == ["done", "failed"]
    assert "step solve was kept through a change of params.scale" in output
    assert "step last has not started" in output


@pytest.mark.slow
def test_a_run_of_the_released_code_compares_without_showing_the_values_that_it_stored(tmp_path_factory):
    with contextlib.closing(InstalledProject(tmp_path_factory.mktemp("compare").resolve())) as project:
        write_solver(project)
        project.run("--dir", "new", env=FIRST)
        project.run("--dir", "other", "--set", "scale=3", env=SECOND)
        project.install(extract(RELEASED[0], tmp_path_factory.mktemp("old")))
        project.run("--dir", "old", env=FIRST)
        assert "first-password" in (project.folder / "old/plan.json").read_text()
        del project.environ["PYTHONPATH"]
        assert rows(project.cli("compare", "old", "new", "--json")) == {}
        output = project.cli("compare", "old", "other")
    assert "password" not in output
    assert ["solve", "key $(env.TOKEN)", "<hidden 1>", "<hidden 2>"] in lines(output)
    assert ["solve", "result error", "0.2", "0.3"] in lines(output)


def test_the_order_of_named_entries_counts_and_no_result_of_a_command_is_left_out(project):
    project.workflow("""
        params: {layers: [{name: conv}, {name: pool}]}
        steps:
          a: {run: cp given.json $(self.out)/results.json}
    """)
    project.write("given.json", '{"format": "csv", "read_data_seconds": 1}')
    project.run("--dir", "a")
    project.edit("{name: conv}, {name: pool}", "{name: pool}, {name: conv}")
    project.write("given.json", '{"format": "hdf5", "read_data_seconds": 2}')
    project.run("--dir", "b")
    output = project.cli("compare", "a", "b", "--json")
    assert rows(output)[None, "param", "layers"] == [["conv", "pool"], ["pool", "conv"]]
    assert rows(output, "results") == {
        ("a", "result", "format"): ["csv", "hdf5"],
        ("a", "result", "read_data_seconds"): [1, 2],
    }


def test_a_long_table_in_the_results_is_one_row(project):
    project.workflow("steps: {a: {run: cp given.json $(self.out)/results.json}}")
    for name, last in (("a", 0), ("b", 1)):
        points = [{"x": x} for x in (*range(40), last)]
        project.write("given.json", json.dumps({"long": points, "short": points[-1:]}))
        project.run("--dir", name)
    results = rows(project.cli("compare", "a", "b", "--json"), "results")
    first, second = results.pop(("a", "result", "long"))
    assert first.startswith("41 entries") and first != second
    assert results == {("a", "result", "short.0.x"): [0, 1]}


def test_mistakes(project):
    assert "at least two" in project.cli("compare", ".", code=2)
    assert "nowhere is not a run directory" in project.cli("compare", "nowhere", ".", code=2)
