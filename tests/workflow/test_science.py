"""The science workflows. With SCIENCE_TESTS=full they also run at their default size, for some minutes each."""

import json
import re

import numpy as np
import pytest

from tests.workflow.examples import WORKFLOWS, code, full_size, published_dry_run, scores, shapes_from_real_layout

TINY = {
    "climate_segmentation": "files=3 maps_per_file=4 height=32 width=48 channels=2 head_channels=4 nodes=1",
    "climate_detection": "files=3 maps_per_file=8 height=32 width=48 widths=[4,4]",
    "hep_classifier": "files=1 events_per_file=100 pixels=8 widths=[4] units=4 groups=1 nodes=1",
}
BASELINES = {
    "climate_segmentation": "background_only",
    "climate_detection": "fixed_guess",
    "hep_classifier": "cut",
}


def leaves(results):
    return [leaf for value in results.values() for leaf in (leaves(value) if isinstance(value, dict) else [value])]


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
        ("climate_segmentation", "#BSUB -nnodes 4560"),
        ("climate_detection", "#SBATCH --nodes=9488"),
        ("hep_classifier", "#SBATCH --nodes=9488"),
    ],
)
def test_the_readmes_command_for_the_published_size_dry_runs(project, tmp_path, name, request_line):
    assert request_line in published_dry_run(project, name, tmp_path)


@pytest.mark.slow
def test_the_readmes_step_for_real_climate_data_reads_files_of_that_layout(project):
    arrays = {"climate/data": ((8, 12, 16), "float32"), "climate/labels_0": ((8, 12), "int64")}
    shapes = shapes_from_real_layout(project, "climate_segmentation", "All-Hist/data-{}.h5", arrays)
    assert shapes == {"fields": (8, 12, 16), "labels": (8, 12)}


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
