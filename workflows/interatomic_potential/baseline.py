"""`baseline.py DATASET OUT`: fits one energy for each element, and scores the model that has only those."""

import json
import sys
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

import hpcdl


def read(dataset, split):
    frames = hpcdl.open_dataset(dataset, split)
    frames = frames.take(range(len(frames)), ["numbers", "energy", "forces"])
    counts = np.array([np.bincount(numbers, minlength=len(chemical_symbols)) for numbers in frames["numbers"]])
    return counts, frames["energy"], frames["forces"].values


def main(dataset, out):
    trained, energy, _ = read(dataset, "train")
    atom_energies = np.linalg.lstsq(trained, energy, rcond=None)[0]
    counts, energy, forces = read(dataset, "test")
    if unseen := [chemical_symbols[number] for number in np.flatnonzero(counts.any(0) & ~trained.any(0))]:
        sys.exit(f"the test frames have {', '.join(unseen)}, which no training frame has")
    errors = {"energy": counts @ atom_energies - energy, "forces": forces}
    rmse = {name: float(np.sqrt(np.mean(values**2))) for name, values in errors.items()}
    (out / "results.json").write_text(json.dumps({"atom_energies": atom_energies.tolist(), "rmse": rmse}))
    print(f"RMSE of the baseline: {rmse['energy']:.3g} eV for energies, {rmse['forces']:.3g} eV/Å for forces")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
