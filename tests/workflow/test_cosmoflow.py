"""The cosmoflow example. With SCIENCE_TESTS=full it also runs at its default size, for some minutes."""

import numpy as np
import pytest

from tests.workflow.examples import code, full_size, published_dry_run, scores, shapes_from_real_layout

TINY = "simulations=8 particles=16 box=64 bins=16 tile=8 widths=[4] groups=1 nodes=1 epochs=2"


@pytest.mark.slow
def test_a_tiny_run_scores_itself_beside_a_baseline(project):
    results = scores(project, "cosmoflow", *(f"--set={value}" for value in TINY.split()))
    assert {"network", "mean"} <= set(results)
    assert all(np.isfinite(score) and score <= 1 for row in results.values() for score in row.values())


@full_size
@pytest.mark.timeout(1600)
@pytest.mark.parametrize("site", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_cosmoflow_finds_sigma8(project, request, site):
    site = request.getfixturevalue("slurm").site if site == "slurm" else site
    assert scores(project, "cosmoflow", "--site", site)["network"]["sigma8"] >= 0.8


def test_the_readmes_command_for_the_published_size_dry_runs(project, tmp_path):
    assert "#SBATCH --nodes=8192" in published_dry_run(project, "cosmoflow", tmp_path)


@pytest.mark.slow
def test_the_readmes_step_for_real_data_reads_files_of_that_layout(project):
    arrays = {"full": ((128, 128, 128, 4), "int16"), "unitPar": ((4,), "float64")}
    shapes = shapes_from_real_layout(project, "cosmoflow", "universes/{}.hdf5", arrays)
    assert shapes == {"density": (128, 128, 128, 4), "cosmology": (3,)}


def test_the_universes_have_the_power_that_they_should():
    simulation = code("cosmoflow/simulate.py")
    assert simulation["transfer"](0.1, 0.3) == pytest.approx(0.18258, rel=1e-4)
    assert simulation["power"](0.1, 0.3, 0.8, 0.96) == pytest.approx(5365, rel=1e-3)
    centres = (np.indices((64,) * 3).reshape(3, -1).T + 0.5) * 4
    moved = [
        (simulation["positions"](np.random.default_rng(0), 64, 256.0, (0.3, sigma8, 0.96)) - centres + 128) % 256 - 128
        for sigma8 in (0.8, 1.6)
    ]
    assert moved[0].std() == pytest.approx(4.6, rel=0.1)
    np.testing.assert_allclose(moved[1], 2 * moved[0], atol=1e-4)
