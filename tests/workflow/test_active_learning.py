"""The active_learning example: rounds of REBOUND simulations, chosen by an ensemble's spread."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "workflows/active_learning"
RANGES = np.array([1.4, 0.3])


@pytest.fixture
def code(monkeypatch):
    """Gives the names that one of the example's files defines."""
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda name: runpy.run_path(str(EXAMPLE / name))
    sys.modules.pop("orbits", None)


def rows(files):
    return np.concatenate([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in sorted(files)])


def results(project, step):
    return json.loads((project.out(step) / "results.json").read_text())


def members_outputs(ensemble, inputs):
    """Worked out in NumPy from the stored weights, and so without hpcdl's prediction."""
    import torch

    for file in sorted(ensemble.glob("*/model.pt")):
        tensors, values = [tensor.numpy() for tensor in torch.load(file, weights_only=True).values()], inputs
        for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
            output = values @ weight.T + bias
            values = np.tanh(output)
        yield output[:, 0]


@pytest.mark.slow
def test_two_rounds_simulate_once_where_the_members_disagree_and_beat_any_constant(project, code):
    pytest.importorskip("rebound")
    project.cli("init", "active_learning", ".")
    tiny = ["rounds=2", "first=14", "batch=10", "pool=300", "test=200", "members=2", "epochs=100"]
    project.cli("run", "workflow.yaml", "--dir", project.dir, *(f"--set={each}" for each in tiny))
    first, second = (rows(project.out(f"simulate.{number}").glob("*/variation.csv")) for number in (1, 2))
    test = rows(project.out("test_runs").glob("variation.csv"))

    assert len(np.unique(np.concatenate([first, second, test])[:, :2], axis=0)) == 14 + 10 + 200
    before, dataset = (results(project, f"dataset.{number}") for number in (1, 2))
    assert dataset["samples"] == {"train": 24} and dataset["reused_shards"] == before["shards"]

    pool, known = code("orbits.py")["draw"](300, "pool", 0, 1), first[:, :2]
    outputs = list(members_outputs(project.out("fit.1"), (pool - known.mean(axis=0)) / known.std(axis=0)))
    assert len(outputs) == 2
    for orbit in second[:, :2]:
        merit = np.std(outputs, axis=0) * np.linalg.norm((pool[:, None] - known) / RANGES, axis=2).min(axis=1)
        assert merit[(pool == orbit).all(axis=1)].item() == pytest.approx(merit.max(), rel=1e-3)
        known = np.vstack([known, orbit])

    rmse = results(project, "score")["errors"]["variation"]["rmse"]
    assert rmse < 0.9 * test[:, 2].std()

    argv = [sys.executable, "curves.py", project.dir, "--baseline", project.dir]
    printed = subprocess.run(argv, cwd=project.folder, capture_output=True, text=True, timeout=60, check=True).stdout
    assert f"{1000 * rmse:.2f}\n" in printed and "24 of 24 simulations (100%)" in printed


@pytest.mark.parametrize("orbits_per_jupiters", [2, 3])
def test_the_eccentricity_varies_most_beside_a_resonance_with_jupiter(code, orbits_per_jupiters):
    pytest.importorskip("rebound")
    variation, resonance = code("simulate.py")["variation"], 5.203 / orbits_per_jupiters ** (2 / 3)
    peak = max(np.linspace(-0.25, 0.25, 26), key=lambda offset: variation(resonance + offset, 0.2))
    assert abs(peak) < 0.12


def test_a_batch_takes_the_highest_peak_first_but_does_not_stay_on_it(code):
    candidates = np.array([[3.3, 0.1], [3.301, 0.1], [2.9, 0.1], [2.1, 0.1]])
    taken = code("choose.py")["pick"](candidates, np.array([10, 9, 1, 100]), candidates[3:], 2)
    assert taken.tolist() == [[3.3, 0.1], [2.9, 0.1]]


def test_an_error_counts_as_reached_only_once_it_stays_so(code):
    needed = code("curves.py")["simulations_needed"]
    assert needed([10, 20, 30, 40], np.array([1, 3, 2, 1]), 2) == "30 of 40 simulations (75%)"
    assert needed([10, 20], np.array([1, 3]), 2) == "more than 20 simulations"
