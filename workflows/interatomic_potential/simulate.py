"""Molecular dynamics of copper-gold clusters and crystals with ASE's EMT potential, unless files are given.

Its results.json has the `files` and the `split` to convert.
"""

import argparse
import json
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet

FRAMES_PER_RUN, STEPS_PER_FRAME = 10, 8


def structure(random):
    """A periodic crystal of 4 or 8 atoms, or a cluster of 6 to 16, with any share of gold."""
    gold = random.random()
    cube = bulk("Cu", "fcc", 3.6 + 0.48 * gold, cubic=True)
    if random.random() < 0.3:
        atoms = cube.repeat((1, 1, random.integers(1, 3)))
    else:
        atoms = cube.repeat(3)
        from_centre = np.linalg.norm(atoms.positions - random.normal(5, 1, 3), axis=1)
        atoms = atoms[np.argsort(from_centre)[: random.integers(6, 17)]]
        atoms.cell, atoms.pbc = None, False
    atoms.symbols[random.random(len(atoms)) < gold] = "Au"
    return atoms


def frames(seed):
    random = np.random.default_rng(seed)
    atoms = structure(random)
    atoms.calc = EMT()
    spread = np.sqrt(atoms.get_masses() * units.kB * random.uniform(600, 1800))
    atoms.set_momenta(spread[:, None] * random.normal(size=(len(atoms), 3)))
    dynamics = VelocityVerlet(atoms, 6 * units.fs)
    for _ in range(FRAMES_PER_RUN):
        dynamics.run(STEPS_PER_FRAME)
        frame = atoms.copy()
        frame.calc = SinglePointCalculator(frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        yield frame


def main(out, runs, data, test_data):
    if test_data and not data:
        raise SystemExit("test_data needs data: the frames to train on")
    if not data:
        data, test_data = str(out / "train.xyz"), str(out / "test.xyz")
        for path, seeds in ((data, range(runs)), (test_data, range(runs, runs + max(1, runs // 4)))):
            ase.io.write(path, [frame for seed in seeds for frame in frames(seed)])
    results = {"files": [data], "split": {"train": 0.8, "val": 0.1, "test": 0.1}}
    if test_data:
        results = {"files": [data, {"glob": test_data, "split": "test"}], "split": {"train": 0.9, "val": 0.1}}
    (out / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", type=int)
    parser.add_argument("--data")
    parser.add_argument("--test-data")
    main(**vars(parser.parse_args()))
