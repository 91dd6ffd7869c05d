"""Chooses the orbits that the next round simulates, from a new pool of random candidates."""

import argparse
from pathlib import Path

import numpy as np
from orbits import HIGH, LOW, draw, save

import hpcdl


def pick(candidates: np.ndarray, weights: np.ndarray, simulated: np.ndarray, count: int) -> np.ndarray:
    """Takes `count` candidates, each time the one with the largest weight times distance to the nearest known orbit.

    Known are the simulated orbits and those taken so far. By weight alone, a whole batch would lie on one peak.
    """

    def distances(orbit: np.ndarray) -> np.ndarray:
        return np.linalg.norm((candidates - orbit) / (HIGH - LOW), axis=1)

    nearest = np.min([distances(orbit) for orbit in simulated], axis=0)
    taken = []
    for _ in range(count):
        taken.append(candidates[np.argmax(weights * nearest)])
        nearest = np.minimum(nearest, distances(taken[-1]))
    return np.array(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("choice", choices=["spread", "distance", "random"])
    for name in ("ensemble", "dataset", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("batch", "pool", "seed", "round"):
        parser.add_argument(f"--{name}", type=int, required=True)
    arguments = parser.parse_args()
    if not 0 < arguments.batch <= arguments.pool:
        parser.error(f"a batch of {arguments.batch} cannot be chosen from a pool of {arguments.pool}")

    candidates = draw(arguments.pool, "pool", arguments.seed, arguments.round)
    if arguments.choice == "random":
        save(candidates[: arguments.batch], arguments.out)
        return
    weights = np.ones(len(candidates))
    if arguments.choice == "spread":
        weights = hpcdl.load_model(arguments.ensemble).predict({"orbit": candidates})["variation_spread"]
        if not weights.any():
            parser.error("the members agree everywhere; a spread needs at least two")
    simulated = hpcdl.open_dataset(arguments.dataset, "train", raw=True)[:]["orbit"]
    save(pick(candidates, weights, simulated, arguments.batch), arguments.out)


if __name__ == "__main__":
    main()
