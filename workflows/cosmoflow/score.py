"""`score.py DATASET ESTIMATES OUT`: R² on the test simulations, beside linear fits to summaries of the density."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np

import hpcdl

PARAMETERS = ("omega_m", "sigma8", "n_s")
SHELLS = 8
dataset, estimates, out = map(Path, sys.argv[1:])


def log_power(tile: np.ndarray) -> np.ndarray:
    """The logarithm of the power in shells of wave number, up to the Nyquist frequency."""
    k = np.sqrt(sum(np.square(axis) for axis in np.meshgrid(*map(np.fft.fftfreq, tile.shape[:3]), sparse=True)))
    squares = np.abs(np.fft.fftn(tile, axes=(0, 1, 2))).reshape(*k.shape, -1).mean(axis=-1, dtype=float) ** 2
    return np.log(1e-9 + np.histogram(k, SHELLS, (1e-9, 0.5), weights=squares)[0])


def spectra_and_truth(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The spectra have the axes (tile, of the density or of its logarithm, term of the fit)."""
    spectra, truth = [], []
    for batch in hpcdl.open_dataset(dataset, split, raw=True).batches(8):
        truth.extend(batch["cosmology"])
        for tile in batch["density"].astype("float32"):
            spectra.append([[1, np.log(tile.mean()), *log_power(field)] for field in (tile, np.log1p(tile))])
    return np.array(spectra), np.array(truth)


known, known_truth = spectra_and_truth("train")
spectra, truth = spectra_and_truth("test")
with h5py.File(estimates / "predictions.h5", locking=False) as file:
    network, simulation = file["cosmology"][()], np.unique(file["origin/file"], return_inverse=True)[1]


def linear_fit(field: int) -> np.ndarray:
    return spectra[:, field] @ np.linalg.lstsq(known[:, field], known_truth, None)[0]


def by_simulation(estimate: np.ndarray) -> np.ndarray:
    """For each tile, the mean of the estimates for all tiles of its simulation."""
    return np.array([estimate[simulation == number].mean(axis=0) for number in simulation])


def r2(estimate: np.ndarray) -> dict[str, float]:
    values = 1 - np.mean(np.square(estimate - truth), axis=0) / truth.var(axis=0)
    return dict(zip(PARAMETERS, values.tolist(), strict=True))


methods = {
    "network": ("the network", network),
    "power_spectrum": ("a linear fit to the power spectrum", linear_fit(0)),
    "log_power_spectrum": ("… to that of the log density", linear_fit(1)),
    "mean": ("the mean of the training set", np.broadcast_to(known_truth.mean(axis=0), truth.shape)),
}
results = {}
print(f"R² on {simulation.max() + 1} unseen simulations")
print(f"{'':36}{'from one tile':>27}{'from all tiles':>27}\n{'':36}" + 2 * "".join(f"{n:>9}" for n in PARAMETERS))
for name, (label, estimate) in methods.items():
    results[name], results[f"{name}_by_simulation"] = both = r2(estimate), r2(by_simulation(estimate))
    print(f"  {label:34}" + "".join(f"{value:9.2f}" for scores in both for value in scores.values()))
(out / "results.json").write_text(json.dumps(results))
