"""The cosmoflow example. With SCIENCE_TESTS=full it also runs at its default size, for some minutes."""

import subprocess
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree
from scipy.special import hyp2f1

from tests.workflow.examples import WORKFLOWS, code, full_size, published_dry_run, scores, shapes_from_real_layout

TINY = (
    "simulations=16 particles=32 mesh_factor=1 time_steps=2 bins=32 tile=16 "
    "widths=[8,8] dense=[16] batch_size=8 epochs=12 groups=1 nodes=1"
)
SIDE, BOX = 32, 128.0  # the default's resolution, in an eighth of its volume
LATTICE = (np.indices((SIDE,) * 3).reshape(3, -1).T + 0.5) / SIDE


@pytest.mark.slow
def test_a_tiny_run_estimates_sigma8_far_better_than_the_mean(project):
    results = scores(project, "cosmoflow", *(f"--set={value}" for value in TINY.split()))
    squared_error = {name: 1 - row["sigma8"] for name, row in results.items()}
    assert max(squared_error["network"], squared_error["power_spectrum"]) < 0.4 * squared_error["mean"]


@full_size
@pytest.mark.timeout(1600)
@pytest.mark.parametrize("site", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_cosmoflow_finds_sigma8_and_omega_m(project, request, site):
    site = request.getfixturevalue("slurm").site if site == "slurm" else site
    found = scores(project, "cosmoflow", "--site", site)["network"]
    assert found["sigma8"] >= 0.9 and found["omega_m"] >= 0.5


def test_the_readmes_command_for_the_published_size_dry_runs(project, tmp_path):
    assert "#SBATCH --nodes=8192" in published_dry_run(project, "cosmoflow", tmp_path)


@pytest.mark.slow
def test_mlperfs_network_takes_the_tiles_of_the_real_data():
    shapes = {"density": (128, 128, 128, 4), "cosmology": (3,)}
    model = code("cosmoflow/model.py")["mlperf"](shapes, [32, 64, 128, 256, 512], [128, 64], 0.5, 0.002)
    assert model.output_shape == (None, 3) and (4**3 * 512, 128) in [weight.shape for weight in model.weights]


@pytest.mark.slow
def test_the_readmes_step_for_real_data_reads_files_of_that_layout(project):
    arrays = {"full": ((128, 128, 128, 4), "int16"), "unitPar": ((4,), "float64")}
    shapes = shapes_from_real_layout(project, "cosmoflow", "universes/{}.hdf5", arrays)
    assert shapes == {"density": (128, 128, 128, 4), "cosmology": (3,)}


@pytest.fixture(scope="module")
def simulation():
    return SimpleNamespace(**code("cosmoflow/simulate.py"))


@pytest.fixture(scope="module")
def universe(simulation):
    """The linear modes of one universe, and today's positions."""
    contrast = simulation.initial_contrast(np.random.default_rng(0), SIDE, BOX, simulation.Cosmology(0.3, 0.8, 0.96))
    return contrast, simulation.evolve(contrast, 0.3, 2, 6)


def wave_numbers():
    k = 2 * np.pi * np.fft.fftfreq(SIDE, BOX / SIDE)
    return np.sqrt(k[:, None, None] ** 2 + k[:, None] ** 2 + k[: SIDE // 2 + 1] ** 2)


def moved(positions):
    """The displacements from the lattice, in particle spacings."""
    return SIDE * ((positions - LATTICE + 0.5) % 1 - 0.5).T


def test_the_linear_spectrum_is_that_of_camb(simulation):
    camb = {0.01: 22174, 0.05: 12102, 0.2: 1887, 1: 64.44}  # it has baryon oscillations, of up to 5%
    found = simulation.power(np.array(list(camb)), simulation.Cosmology(0.3, 0.8, 0.96))
    assert found == pytest.approx(list(camb.values()), rel=0.05)


def test_the_initial_modes_have_that_spectrum(simulation, universe):
    k = wave_numbers()
    inside = (k > 0) & (k < 0.75)
    measured = np.abs(universe[0][inside]) ** 2 * BOX**3 / SIDE**6
    assert np.mean(measured / simulation.power(k[inside], (0.3, 0.8, 0.96))) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("omega_m", [0.15, 0.45])
def test_large_scales_grow_as_linear_theory_says(simulation, universe, omega_m):
    exact = [a * hyp2f1(1 / 3, 1, 11 / 6, a**3 * (1 - 1 / omega_m)) for a in (0.1, 1)]
    assert simulation.growth(omega_m)[0](0.1) == pytest.approx(exact[0] / exact[1], rel=1e-3)
    contrast, large = 0.1 * universe[0], wave_numbers() < 0.08
    displacement = moved(simulation.evolve(contrast, omega_m, 2, 6)).reshape(3, SIDE, SIDE, SIDE)
    k = simulation.wave_vectors(SIDE)
    today = -sum(1j * k[axis] * np.fft.rfftn(displacement[axis]) for axis in range(3))
    assert np.linalg.norm((today - contrast)[large]) < 0.02 * np.linalg.norm(contrast[large])


def test_gravity_brings_about_the_second_order_of_the_initial_conditions(simulation, universe):
    """The odd orders cancel between a universe and its negative. The mesh is finer, as its errors do not cancel."""
    contrast = universe[0] * (wave_numbers() < 0.08)
    even = sum(moved(simulation.evolve(sign * contrast, 0.3, 3, 6)) for sign in (1, -1)) / 2
    second = simulation.displacements(contrast)[1]
    assert np.sum(even * second) / np.sum(second**2) == pytest.approx(1, abs=0.1)


def test_small_scales_have_the_nonlinear_power_of_hmcode(universe):
    contrast, positions = universe
    counts = np.histogramdd(positions, 4 * SIDE, [(0, 1)] * 3)[0]
    low = np.r_[: SIDE // 2, -SIDE // 2 : 0]
    modes, shell = np.fft.rfftn(counts)[np.ix_(low, low, range(SIDE // 2 + 1))], abs(wave_numbers() - 0.525) < 0.075
    boost = np.sum(np.abs(modes[shell]) ** 2) / np.sum(np.abs(contrast[shell]) ** 2)
    assert boost == pytest.approx(2.5, rel=0.2)  # HMcode 2020's ratio to the linear power in this shell


def test_halos_form_in_the_numbers_of_jenkins_mass_function(universe):
    """Friends of friends at 0.2 spacings bound an overdensity of about 180, and 20 particles are 1.07e14 Msun/h."""
    positions = universe[1].astype(float) % 1
    pairs = KDTree(positions, boxsize=1).query_pairs(0.2 / SIDE, output_type="ndarray")
    friends = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (SIDE**3, SIDE**3))
    members = np.bincount(csgraph.connected_components(friends, directed=False)[1])
    assert np.sum(members >= 20) == pytest.approx(56, rel=0.3) and members.max() > 100


def simulate(*arguments):
    command = [sys.executable, WORKFLOWS / "cosmoflow/simulate.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_a_snapshot_has_no_masses_that_would_give_omega_m_away(tmp_path):
    assert simulate(0, 8, 2, 2, 32, tmp_path / "snapshot.h5").returncode == 0
    with h5py.File(tmp_path / "snapshot.h5") as file:
        assert set(file["Header"].attrs) == {"BoxSize", "Omega0", "Sigma8", "PrimordialIndex"}
        assert {name: array.shape for name, array in file["PartType1"].items()} == {"Coordinates": (8**3, 3)}
        assert 0 <= np.min(file["PartType1/Coordinates"]) < 1 and 31 < np.max(file["PartType1/Coordinates"]) <= 32


@pytest.mark.parametrize(
    ("particles", "steps", "error"),
    [(7, 2, "particles must be even, not 7"), (8, 0, "time_steps must be positive, not 0")],
)
def test_the_simulation_refuses_impossible_settings(tmp_path, particles, steps, error):
    result = simulate(0, particles, 2, steps, 32, tmp_path / "snapshot.h5")
    assert (result.returncode, result.stderr.strip()) == (1, error)
