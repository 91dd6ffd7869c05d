"""Prints the test error of finished runs against their number of simulations, beside that of baseline runs."""

import argparse
from pathlib import Path

import numpy as np

import hpcdl


def curve(run: Path) -> tuple[list[int], list[float]]:
    """The number of simulations and the test RMSE in each round."""
    status = hpcdl.status(run)
    if status["state"] != "done":
        raise hpcdl.HpcdlError(f"{run} is not done: it is {status['state']}")
    results = status["repeats"]["learn"]["results"]
    return results["dataset"]["samples.train"], results["score"]["errors.variation.rmse"]


def simulations_needed(sizes: list[int], errors: np.ndarray, goal: float) -> str:
    """Names the first round from which the error stays at or below `goal`."""
    for start, size in enumerate(sizes):
        if max(errors[start:]) <= goal:
            return f"{size} of {sizes[-1]} simulations ({size / sizes[-1]:.0%})"
    return f"more than {sizes[-1]} simulations"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--baseline", nargs="+", type=Path, required=True, help="a run for each of the others")
    arguments = parser.parse_args()
    if len(arguments.runs) != len(arguments.baseline):
        parser.error("name as many runs after --baseline as before it")
    try:
        all_sizes, all_errors = zip(*map(curve, arguments.runs + arguments.baseline), strict=True)
    except hpcdl.HpcdlError as error:
        parser.error(str(error))
    sizes = all_sizes[0]
    if any(each != sizes for each in all_sizes):
        parser.error("the runs differ in their rounds or in their numbers of simulations")
    ours, baseline = np.split(np.array(all_errors), 2)
    pairs = list(zip([run.name for run in arguments.runs], ours, baseline, strict=True))
    pairs.append(("mean", ours.mean(axis=0), baseline.mean(axis=0)))

    print(f"Test RMSE in thousandths\n{'simulations':16}" + "".join(f"{size:7}" for size in sizes))
    for runs, errors in ((arguments.runs, ours), (arguments.baseline, baseline)):
        for name, row in zip([*(run.name for run in runs), "mean"], [*errors, errors.mean(axis=0)], strict=True):
            print(f"{name:16}" + "".join(f"{1000 * error:7.2f}" for error in row))
    print("\nThe baseline's final error takes")
    for name, errors, baseline_errors in pairs:
        print(f"{name:16}{simulations_needed(sizes, errors, baseline_errors[-1])}")


if __name__ == "__main__":
    main()
