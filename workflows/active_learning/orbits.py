"""Draws orbits at random: a semi-major axis `a` in AU and an eccentricity `e`, each uniform in its range."""

import argparse
import json
from pathlib import Path

import numpy as np

LOW, HIGH = np.array([2.1, 0.0]), np.array([3.5, 0.3])
PURPOSES = ["first", "test", "pool"]


def draw(count: int, purpose: str, seed: int, round_number: int = 0) -> np.ndarray:
    """Rows of (a, e). Each purpose and round has its own random numbers, so no test orbit is ever a candidate."""
    return np.random.default_rng([seed, PURPOSES.index(purpose), round_number]).uniform(LOW, HIGH, (count, 2))


def save(orbits: np.ndarray, out: Path) -> None:
    """Writes `orbits.csv`, and `results.json` with the same orbits as the items of a `foreach`."""
    np.savetxt(out / "orbits.csv", orbits, delimiter=",", header="a,e", comments="")
    (out / "results.json").write_text(json.dumps({"orbits": [{"a": a, "e": e} for a, e in orbits.tolist()]}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=PURPOSES)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    save(draw(arguments.count, arguments.purpose, arguments.seed), arguments.out)
