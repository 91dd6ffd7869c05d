"""The science workflows. With SCIENCE_TESTS=full they also run at their default size, for some minutes each."""

import json
import re
import sys

import numpy as np
import pytest

from tests.workflow.examples import WORKFLOWS, code, full_size, published_dry_run, scores, shapes_from_real_layout


def flags(settings):
    return [f"--set={each}" for each in settings.split()]


def unscored_outputs(project):
    results = [json.loads(file.read_text()) for file in project.dir.glob("steps/*/out/results.json")]
    return sum("is not scored" in warning for each in results for warning in each.get("warnings", []))


@pytest.mark.slow
def test_a_tiny_segmentation_beats_calling_every_pixel_background(project):
    settings = "files=5 maps_per_file=40 height=32 width=48 channels=8 head_channels=8 rates=[2] nodes=1"
    training = "epochs=12 batch_size=4 learning_rate=0.02 class_weights=[1,8,5]"
    found = scores(project, "climate_segmentation", *flags(f"{settings} {training}"))
    assert found["network"]["mean"] > found["background_only"]["mean"] + 0.1 and not unscored_outputs(project)


@pytest.mark.slow
def test_both_tiny_detectors_beat_a_fixed_guess(project):
    settings = "files=1 test_files=1 maps_per_file=96 labelled_every=2 height=32 width=48 widths=[16,16] epochs=24"
    training = "seeds=1 batch_size=8 labelled_batch_size=4 learning_rate=0.01"
    found = scores(project, "climate_detection", *flags(f"{settings} {training}"))
    for name in ("with_unlabelled", "labelled_only"):
        assert found[name]["map_10"] > 2 * found["fixed_guess"]["map_10"] > 0


@pytest.mark.slow
def test_both_tiny_classifiers_beat_a_cut_on_the_total_momentum(project):
    pytest.importorskip("pythia8mc")
    settings = "files=1 events_per_file=150 pixels=16 widths=[8,8] units=8 groups=1 nodes=1"
    found = scores(project, "hep_classifier", *flags(f"{settings} epochs=8 batch_size=16 learning_rate=0.01"))
    assert min(found["cnn"]["auc"], found["lstm"]["auc"]) > max(found["total_pt"]["auc"], 0.5) + 0.1
    assert found["signal_region"]["signal_kept"] > 0.2 and found["signal_region"]["background_kept"] < 0.05
    assert not unscored_outputs(project)


@pytest.mark.slow
def test_a_tiny_search_and_its_large_batches_beat_the_mean(project):
    project.cli("init", "search_and_scale", ".")
    settings = "spectra=2000 trials=2 epochs=4 slots=1 nodes=1 large_batch=64"
    project.cli("run", "workflow.yaml", "--dir", project.dir, *flags(settings))
    losses = json.loads((project.out("compare") / "results.json").read_text())
    assert losses["mean"] == pytest.approx(1, abs=0.1)  # the targets are standardized
    assert max(losses["small"], losses["scaled"], losses["unscaled"]) < 0.6 * losses["mean"]


@pytest.mark.slow
def test_the_pytorch_script_beats_the_mean(project):
    project.cli("init", "pytorch", ".")
    project.cli("run", "workflow.yaml", "--dir", project.dir, f"--set=env={sys.prefix}", *flags("epochs=2 nodes=1"))
    with np.load(project.out("spectra") / "spectra.npz") as arrays:
        val, train = np.split(arrays["position"], [1024])
    loss = json.loads((project.out("fit") / "results.json").read_text())["val_loss"]
    assert loss < 0.1 * np.mean((val - train.mean()) ** 2)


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
def test_both_classifiers_beat_the_published_cuts(project):
    pytest.importorskip("pythia8mc")
    found = scores(project, "hep_classifier")
    assert found["signal_region"]["background_kept"] < 0.02
    assert min(found["cnn"]["signal_kept"], found["lstm"]["signal_kept"]) >= found["signal_region"]["signal_kept"] + 0.1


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


def test_the_classifiers_figures_weigh_events_and_halve_ties():
    score, events = (
        code("hep_classifier/score.py"),
        {"signal": np.array([1, 1, 0, 0]), "weight": np.array([1, 3, 2, 6])},
    )
    assert score["auc"](np.array([0.9, 0.5, 0.5, 0.7]), events) == pytest.approx((1 * 8 + 3 * 2 / 2) / (4 * 8))
    assert score["signal_kept"](np.array([0.9, 0.5, 0.5, 0.7]), events) == pytest.approx(1 / 4)
    assert score["signal_kept"](np.zeros(4), events) == pytest.approx(0.01)


def test_the_detector_finds_the_mass_of_a_pair_of_photons_and_misses_a_neutrino():
    pytest.importorskip("pythia8mc")
    detector = code("hep_classifier/detector.py")
    pythia = detector["pythia8mc"].Pythia("", False)
    pythia.event.init("", pythia.particleData)
    for species, pt, phi in ((22, 400, 0.3), (22, 400, -0.3), (12, 900, 2)):
        pythia.event.append(species, 1, 0, 0, pt * np.cos(phi), pt * np.sin(phi), 0, pt)
    towers = detector["towers"](pythia.event, 256, np.random.default_rng(0))
    assert list(towers["em"]) == [1, 1] and list(towers["tracks"]) == [0, 0]
    assert detector["jets"](towers, 0.4, 30, 2.5)["pt"] == pytest.approx([400, 400], rel=0.03)
    assert detector["jets"](towers, 1.0, 200, 2.0)["mass"] == pytest.approx([800 * np.sin(0.3)], rel=0.05)
