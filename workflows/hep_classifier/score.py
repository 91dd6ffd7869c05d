"""`score.py DATASET CNN LSTM OUT`: how well the networks find the signal among the test events, beside cuts on jets."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np

import hpcdl

VARIABLES = {
    "total_pt": "the small jets' total pt",
    "small_jets": "the number of small jets",
    "large_jets": "the number of large jets",
    "mass": "the large jets' summed mass",
    "eta_gap": "the eta gap of two large jets",
}
BACKGROUND_KEPT, RESAMPLINGS = 0.01, 100

Events = dict[str, np.ndarray]


def roc(scores: np.ndarray, events: Events) -> tuple[np.ndarray, np.ndarray]:
    """The weighted shares of background and of signal that pass, as a threshold falls through all scores."""
    level = np.unique(-scores, return_inverse=True)[1].ravel()
    passed = (np.bincount(level, events["weight"] * (events["signal"] == label)).cumsum() for label in (0, 1))
    background, signal = (np.append(0, weight / weight[-1]) for weight in passed)
    return background, signal


def auc(scores: np.ndarray, events: Events) -> float:
    """The chance that a signal event scores above a background event. A tie counts half."""
    background, signal = roc(scores, events)
    return float(np.diff(background) @ (signal[1:] + signal[:-1]) / 2)


def signal_kept(scores: np.ndarray, events: Events) -> float:
    """The share of the signal above the threshold that keeps BACKGROUND_KEPT of the background."""
    return float(np.interp(BACKGROUND_KEPT, *roc(scores, events)))


def measure(scores: np.ndarray, events: Events) -> dict[str, float]:
    """Both figures, each with its standard deviation over resamplings of the events."""
    counts = np.random.default_rng(0).poisson(size=(RESAMPLINGS, len(scores)))
    resampled, results = [{**events, "weight": events["weight"] * each} for each in counts], {}
    for figure in (auc, signal_kept):
        results[figure.__name__] = figure(scores, events)
        results[f"{figure.__name__}_error"] = float(np.std([figure(scores, each) for each in resampled]))
    return results


def logistic_regression(train: Events, test: Events) -> np.ndarray:
    """The test events' log-odds, from all variables. It is fitted by Newton's method, with a weak ridge."""
    mean, spread = train["cuts"].mean(axis=0), train["cuts"].std(axis=0)
    x, x_test = (np.insert((events["cuts"] - mean) / spread, 0, 1, axis=1) for events in (train, test))
    slopes, ridge = np.zeros(x.shape[1]), 0.1 * np.eye(x.shape[1])
    for _ in range(25):
        chance = (1 + np.tanh(x @ slopes / 2)) / 2
        gradient = x.T @ (train["weight"] * (chance - train["signal"])) + ridge @ slopes
        slopes -= np.linalg.solve(x.T * (train["weight"] * chance * (1 - chance)) @ x + ridge, gradient)
    return x_test @ slopes


def signal_region(events: Events) -> dict[str, float]:
    """The shares that pass the cuts with which Bhimji et al. 2017 compare their network."""
    cuts = dict(zip(VARIABLES, events["cuts"].T, strict=True))
    heavy = cuts["mass"] > np.where(cuts["large_jets"] >= 5, 600, 800)
    passed = (cuts["large_jets"] >= 4) & heavy & (cuts["eta_gap"] < 1.4)
    return {
        name: float(np.average(passed, weights=events["weight"] * (events["signal"] == label)))
        for name, label in (("signal_kept", 1), ("background_kept", 0))
    }


def read(dataset: Path, split: str) -> Events:
    events = hpcdl.open_dataset(dataset, split, raw=True)
    return events.take(range(len(events)), ["cuts", "signal", "weight"])


def predictions(folder: Path) -> np.ndarray:
    with h5py.File(folder / "predictions.h5", locking=False) as file:
        return file["signal"][()].ravel()


def main(dataset: Path, cnn: Path, lstm: Path, out: Path) -> None:
    train, test = read(dataset, "train"), read(dataset, "test")
    rows = {
        "cnn": ("the calorimeter CNN", predictions(cnn)),
        "lstm": ("the jet LSTM", predictions(lstm)),
        "regression": ("a logistic regression on all five below", logistic_regression(train, test)),
    }
    for column, (name, label) in enumerate(VARIABLES.items()):
        sign = 1 if auc(train["cuts"][:, column], train) > 0.5 else -1
        rows[name] = f"a cut on {label}", sign * test["cuts"][:, column]
    results = {name: measure(scores, test) for name, (_, scores) in rows.items()}
    region = signal_region(test)
    (out / "results.json").write_text(json.dumps({**results, "signal_region": region}))

    print(
        f"{len(test['signal']):,} unseen events".ljust(44)
        + f"AUC              signal kept at {BACKGROUND_KEPT:.0%} background"
    )
    for name, (label, _) in rows.items():
        figures = "{auc:.3f} ± {auc_error:.3f}    {signal_kept:.2f} ± {signal_kept_error:.2f}".format(**results[name])
        print(f"  {label:42}{figures}")
    print(
        "The published cuts keep {signal_kept:.2f} of the signal, at {background_kept:.1%} background.".format(**region)
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
