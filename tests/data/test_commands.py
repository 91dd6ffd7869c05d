"""Conversion, inspection and staging through the `hpcdl` command."""

import json

import numpy as np
import pytest

import hpcdl

SIMULATE = """
import sys, h5py, numpy as np
omega, out = float(sys.argv[1]), sys.argv[2]
with h5py.File(f"{out}/snapshot.h5", "w") as file:
    file["PartType1/Coordinates"] = np.random.default_rng(int(100 * omega)).uniform(0, 64, (5000, 3))
    file.create_group("Header").attrs.update(Omega0=omega, BoxSize=64.0)
"""
WORKFLOW = """
name: w
steps:
  simulate:
    foreach: {omega: [0.1, 0.2, 0.3, 0.4, 0.5]}
    run: python simulate.py $(item.omega) $(self.out)
  dataset:
    convert:
      files: $(steps.simulate.out)/*/snapshot.h5
      fields:
        density: {source: PartType1/Coordinates, grid: {bins: 32, box: Header@BoxSize}, tile: [16, 16, 16],
                  normalize: [log1p, standardize]}
        cosmology: {source: ["Header@Omega0", "@item.omega"], per: file, normalize: minmax}
      split: {train: 0.8, val: 0.2}
"""


@pytest.mark.slow
def test_simulations_become_a_dataset_that_grows(project):
    project.write("simulate.py", SIMULATE)
    project.workflow(WORKFLOW)
    project.run()
    out = project.out("dataset")
    val = hpcdl.open_dataset(out, "val", raw=True)[:]
    assert val["cosmology"].tolist() == [[0.2, 0.2]] * 8
    np.testing.assert_allclose(val["density"].sum(), 5000, rtol=1e-6)

    project.edit("0.5]", "0.5, 0.6]")
    project.run()
    results = json.loads((out / "results.json").read_text())
    assert (sum(results["samples"].values()), results["shards"], results["reused_shards"]) == (48, 6, 5)

    shown = project.cli("inspect", out, "--verify")
    assert "log1p, standardize; in training after log1p" in shown
    assert "All 6 files match their checksums" in shown
    assert "wrote 7 files" in project.cli("stage", out, "copy")
    with open(project.folder / "copy/val/00000.h5", "r+b") as file:
        file.write(b"rot")
    assert "(16, 16, 16)" in project.cli("inspect", "copy")
    assert "val/00000.h5 does not match its checksum" in project.cli("inspect", "copy", "--verify", code=2)
    assert "wrote 1 files" in project.cli("stage", out, "copy")
    project.cli("inspect", "copy", "--verify")


def test_mistakes_in_the_data_are_told_without_a_traceback(project):
    project.write("t.csv", "mass;kind\n1,5;a\nNA;b\n")
    project.workflow("{name: w, steps: {dataset: {convert: {files: t.csv, fields: {m: {source: mass}}}}}}")
    assert "t.csv: field 'm' (mass), sample 1: a value is missing" in project.run(code=1)
    assert not project.out("dataset").exists()
    assert "mass: {source: mass, missing: drop}" in project.cli("inspect", "t.csv")
    assert "nothing.h5: no such file" in project.cli("inspect", "nothing.h5", code=2)
    assert "has no checksums" in project.cli("inspect", "t.csv", "--verify", code=2)
