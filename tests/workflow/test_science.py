"""The science workflows. With SCIENCE_TESTS=full they also run at their default size, for some minutes each."""

import json
import os
import re
import runpy
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcdl

WORKFLOWS = Path(__file__).parents[2] / "workflows"
TINY = {
    "cosmoflow": "simulations=8 particles=16 box=64 bins=16 tile=8 widths=[4] groups=1 nodes=1",
    "climate_segmentation": "files=3 maps_per_file=4 height=32 width=48 channels=2 head_channels=4 nodes=1",
    "climate_detection": "files=3 maps_per_file=8 height=32 width=48 widths=[4,4]",
    "hep_classifier": "files=1 events_per_file=100 pixels=8 widths=[4] units=4 groups=1 nodes=1",
}
BASELINES = {
    "cosmoflow": "mean",
    "climate_segmentation": "background_only",
    "climate_detection": "fixed_guess",
    "hep_classifier": "cut",
}
full_size = pytest.mark.skipif(os.environ.get("SCIENCE_TESTS") != "full", reason="SCIENCE_TESTS is not full")


def scores(project, name, *arguments):
    project.cli("init", name, ".")
    run = project.start("run", "workflow.yaml", "--dir", project.dir, *arguments)
    run.wait(1500)
    print(project.finish(run))
    return json.loads((project.out("score") / "results.json").read_text())


def leaves(results):
    return [leaf for value in results.values() for leaf in (leaves(value) if isinstance(value, dict) else [value])]


def code(name):
    return runpy.run_path(str(WORKFLOWS / name))


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_a_tiny_run_scores_itself_beside_a_baseline(project, name):
    results = scores(project, name, *(f"--set={value}" for value in [*TINY[name].split(), "epochs=2"]))
    assert BASELINES[name] in results
    warnings = [
        json.loads(file.read_text()).get("warnings", []) for file in project.dir.glob("steps/*/out/results.json")
    ]
    assert sum("is not scored" in each for some in warnings for each in some) == 2 * (name == "climate_detection")
    assert len(results) > 1 and all(np.isfinite(score) and score <= 1 for score in leaves(results))


def emulated(project, *arguments):
    project.cli("init", "emulator", ".")
    project.cli("run", "workflow.yaml", "--dir", project.dir, *arguments, env={"OMP_NUM_THREADS": "1"})
    return json.loads((project.out("forecast") / "results.json").read_text())["leads"]["next"]


@pytest.mark.slow
def test_the_emulator_beats_persistence_at_every_lead(project):
    leads = emulated(project, "--set", "epochs=4")
    assert len(leads["rmse"]) == 6 and np.all(np.array(leads["rmse"]) < 0.9 * np.array(leads["persistence"]))
    assert "This could not be drawn" not in (project.dir / "report.html").read_text()


@full_size
def test_the_readmes_emulator_of_era5_is_within_1_8_kelvin_after_six_hours(project, corpus):
    file = corpus / "grib/era5-2mt-2019-03-uk.grib"
    readme = (WORKFLOWS / "emulator/README.md").read_text().replace("\\\n", "")
    (settings,) = re.findall(r"^    hpcdl run workflow.yaml --set data=era5.grib (.*)", readme, re.MULTILINE)
    leads = emulated(project, f"--set=data={file}", *settings.split())
    assert leads["rmse"][5] <= 1.8 < leads["climatology"][5] < leads["persistence"][5]


def potential(project, *settings):
    """The test RMSEs of the network and of the baseline."""
    project.cli("init", "interatomic_potential", ".")
    arguments = [f"--set={each}" for each in settings]
    run = project.start("run", "workflow.yaml", "--dir", project.dir, *arguments)
    run.wait(500)
    project.finish(run)
    test, baseline = (json.loads((project.out(step) / "results.json").read_text()) for step in ("test", "baseline"))
    return {name: test["errors"][name]["rmse"] for name in ("energy", "forces")}, baseline["rmse"]


@pytest.mark.slow
def test_a_tiny_potential_beats_the_energies_of_the_elements_and_zero_forces(project):
    network, baseline = potential(project, "runs=16", "epochs=10", "width=16", "batch_size=8")
    assert network["forces"] < 0.4 * baseline["forces"] and network["energy"] < 0.7 * baseline["energy"]


@full_size
def test_the_potential_of_ethanol_and_methanol_is_within_0_13_ev_per_angstrom(project, corpus):
    files = [f"{key}={corpus}/atoms/{split}_eth_meth.xyz" for key, split in (("data", "train"), ("test_data", "test"))]
    network, baseline = potential(project, *files)
    assert network["forces"] <= 0.13 and network["energy"] <= 0.05 and baseline["forces"] == pytest.approx(1.18, 0.01)


def test_the_neighbours_of_a_crystal_include_its_periodic_images():
    functions, structure = code("interatomic_potential/neighbours.py"), (np.eye(3)[:2] / 2, 2 * np.eye(3))
    for pbc, expected in (([0, 0, 0], [0.5] * 2), ([1, 0, 0], [0.5] * 2 + [2.5] * 2 + [4] * 4)):
        pairs, offsets = (functions[name](*structure, np.array(pbc, bool), 2.1) for name in ("pairs", "offsets"))
        apart = structure[0][pairs[:, 1]] + offsets - structure[0][pairs[:, 0]]
        assert sorted((apart**2).sum(axis=1)) == expected


@full_size
@pytest.mark.timeout(1600)
@pytest.mark.parametrize("site", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_cosmoflow_finds_sigma8(project, request, site):
    site = request.getfixturevalue("slurm").site if site == "slurm" else site
    assert scores(project, "cosmoflow", "--site", site)["network"]["sigma8"] >= 0.8


@full_size
@pytest.mark.timeout(1600)
def test_segmentation_finds_both_rare_classes(project):
    found = scores(project, "climate_segmentation")["network"]
    assert min(found["cyclone"], found["river"]) >= 0.5


@full_size
@pytest.mark.timeout(1600)
def test_both_detectors_beat_a_fixed_guess(project):
    found = {name: each["map_10"] for name, each in scores(project, "climate_detection").items()}
    assert min(found["with_unlabelled"], found["labelled_only"]) >= found["fixed_guess"] + 0.4


@full_size
@pytest.mark.timeout(1600)
def test_both_classifiers_beat_a_cut(project):
    found = scores(project, "hep_classifier")
    assert min(found["cnn"], found["lstm"]) >= found["cut"] + 0.03


@pytest.mark.parametrize(
    ("name", "request_line"),
    [
        ("cosmoflow", "#SBATCH --nodes=8192"),
        ("climate_segmentation", "#BSUB -nnodes 4560"),
        ("climate_detection", "#SBATCH --nodes=9488"),
        ("hep_classifier", "#SBATCH --nodes=9488"),
    ],
)
def test_the_readmes_command_for_the_published_size_dry_runs(project, tmp_path, name, request_line):
    project.cli("init", name, ".")
    readme = (project.folder / "README.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^    hpcdl (run .*--dry-run.*)", readme, re.MULTILINE)
    assert request_line in project.cli(*shlex.split(command), env={"SCRATCH": str(tmp_path), "PROJECT": "abc"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "arrays", "shapes"),
    [
        (
            "cosmoflow",
            "universes/{}.hdf5",
            {"full": ((128, 128, 128, 4), "int16"), "unitPar": ((4,), "float64")},
            {"density": (128, 128, 128, 4), "cosmology": (3,)},
        ),
        (
            "climate_segmentation",
            "All-Hist/data-{}.h5",
            {"climate/data": ((8, 12, 16), "float32"), "climate/labels_0": ((8, 12), "int64")},
            {"fields": (8, 12, 16), "labels": (8, 12)},
        ),
    ],
)
def test_the_readmes_step_for_real_data_reads_files_of_that_layout(project, name, path, arrays, shapes):
    (step,) = re.findall(r"```yaml\n(.*?)```", (WORKFLOWS / name / "README.md").read_text(), re.DOTALL)
    project.workflow("steps:\n" + "".join(f"  {line}\n" for line in step.splitlines()))
    for number in range(10):
        with h5py.File(project.write(path.format(number), ""), "w") as file:
            for key, (shape, dtype) in arrays.items():
                file.create_dataset(key, shape, dtype, fillvalue=number)[0] = number + 1
    project.run()
    assert hpcdl.open_dataset(project.out("dataset"), "test").shapes == shapes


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


def test_average_precision_counts_a_true_box_once():
    truth = np.array([[[0, 0, 2, 2, 0], [4, 4, 6, 6, 0], [8, 8, 9, 9, 0], [0, 4, 2, 6, 1]]], float)
    hit, again, other_kind, half = [0, 0, 2, 2, 0, 9], [0, 0, 2, 2, 0, 8], [0, 4, 2, 6, 0, 7], [4, 4, 6, 5, 0, 6]
    precision, found = (
        code("climate_detection/score.py")["average_precision"],
        [np.array([half, hit, again, other_kind])],
    )
    assert precision(found, truth, 0, 0.5) == pytest.approx((1 + 2 / 4) / 3)
    assert precision(found, truth, 0, 0.6) == pytest.approx(1 / 3)
    assert precision(found, truth, 1, 0.1) == 0


def test_the_auc_weighs_events_and_halves_ties():
    events = {"signal": np.array([1, 1, 0, 0]), "weight": np.array([1, 3, 2, 6])}
    auc = code("hep_classifier/score.py")["auc"](np.array([[0.9], [0.5], [0.5], [0.7]]), events)
    assert auc == pytest.approx((1 * 8 + 3 * 2 / 2) / (4 * 8))
