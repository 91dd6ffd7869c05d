"""The report of real runs, however they end."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

import hpcdl
from tests.clusters import wait_until
from tests.training import write_training

pytestmark = pytest.mark.xdist_group("report")

GATED = "steps: {a: {run: 'touch begun; until test -e open; do sleep 0.05; done'}, b: {run: 'true', after: a}}"


def says(project, state):
    page = project.dir / "report.html"
    return page.exists() and f"<title>w: {state}</title>" in page.read_text()


def test_a_failed_run_shows_its_error_as_text(project, browser):
    project.workflow(r"""steps: {a: {run: "printf '<b>caf\\351</b>'; exit 3", retries: 1}, b: {run: ls, after: a}}""")
    project.run(code=1)
    browser.open(project.dir / "report.html")
    assert browser.each("g.step text") == ["a", "failed", "b", "waiting"]
    assert "<b>caf\N{REPLACEMENT CHARACTER}</b>" in browser.each("pre")[0]
    assert browser.each("path.failure") == ["error; the job ended"] * 2
    assert browser.each("b, .broken") == []


@pytest.mark.slow
def test_live_cancelled_and_detached_runs_have_a_report(project):
    project.workflow(GATED)
    project.run("--detach")
    project.wait_for_file("begun")
    assert project.cli("report") == "runs/w/report.html\n"
    assert says(project, "running")
    project.cli("cancel", project.dir)
    assert says(project, "cancelled")
    project.assert_nothing_left()  # the job writes the page too, as it ends
    project.run("--detach")
    assert not says(project, "cancelled")
    project.write("open", "")
    wait_until(lambda: says(project, "done"), "the last job's report")


def test_a_report_that_cannot_be_written_fails_no_run_and_can_go_elsewhere(project, caplog):
    project.workflow("steps: {a: {run: 'true'}}")
    (project.dir / "report.html").mkdir(parents=True)
    assert hpcdl.run(project.folder / "w.yaml", dir=project.dir)["state"] == "done"
    assert f"could not write {project.dir}/report.html" in caplog.text
    before = {path: path.lstat().st_mtime_ns for path in [project.dir, *project.dir.rglob("*")]}
    project.cli("report", project.dir, "--output", "copy.html")
    assert "<title>w: done</title>" in (project.folder / "copy.html").read_text()
    assert before == {path: path.lstat().st_mtime_ns for path in [project.dir, *project.dir.rglob("*")]}
    assert "cannot write" in project.cli("report", project.dir, "--output", "missing/copy.html", code=2)
    assert "not a run directory" in project.cli("report", ".", code=2)


def test_a_results_file_that_is_nested_too_deeply_costs_neither_status_nor_the_report(project):
    project.write("deep.json", "[" * 100_000)
    project.workflow("steps: {r: {repeat: {rounds: 1, steps: {a: {run: cp deep.json $(self.out)/results.json}}}}}")
    assert "could not write" not in project.run()
    assert project.status()["repeats"]["r"]["results"] == {"a": {}}
    assert "could not be drawn" not in (project.dir / "report.html").read_text()


def test_drawing_imports_no_heavy_library():
    code = "import sys, hpcdl.report.write, hpcdl.report.page; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hpcdl.report.charts" in loaded
    assert not {"numpy", "h5py", "tensorflow", "parsl", "mpi4py", "optuna"} & set(loaded)


@pytest.mark.slow
def test_a_real_training_reaches_the_report_and_tensorboard(project, browser):
    if not importlib.util.find_spec("tensorboard"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("tensorboard is not installed")
    write_training(project)
    project.write("boards.py", "import keras\ndef make():\n    return keras.callbacks.TensorBoard('boards', 1)")
    project.edit("xla: false", "xla: false\n      callbacks: boards.py:make")
    assert "The report is runs/w/report.html" in project.run()
    lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]

    browser.open(project.dir / "report.html")
    assert browser.each(".broken") == []
    assert f"{lines[-1]['val_loss']:.4g}" in browser.each("dd")
    titles = {title.removesuffix(" (log scale)") for title in browser.each("figcaption")}
    assert titles == {
        *("Loss by epoch", "Loss by time", "Samples per second", "Estimated FLOP per second"),
        *("Where a step's time went", "Groups on the switches", "y: predicted against true"),
    }
    assert browser.each("svg[aria-label^='y:'] .dots", "e.getAttribute('d').split('M').length - 1") == [80]

    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    for split, key in (("train", "loss"), ("validation", "val_loss")):
        (file,) = (project.folder / "boards" / split).iterdir()
        values = [value for event in EventFileLoader(str(file)).Load() for value in event.summary.value]
        losses = [memoryview(v.tensor.tensor_content).cast("f")[0] for v in values if v.tag == "epoch_loss"]
        assert losses == pytest.approx([line[key] for line in lines])
