"""Follows asteroids for 150 years with REBOUND, and prints as CSV how much the eccentricity of each one varies."""

import argparse
import csv
import math
import statistics
import sys

import rebound

STEP = 0.1  # in years: a thirtieth of the shortest period
SAMPLES, STEPS_PER_SAMPLE = 100, 15


def variation(a: float, e: float) -> float:
    """The standard deviation over time of the eccentricity of an asteroid that starts with `a` (in AU) and `e`.

    The asteroid has no mass, and starts at its perihelion. Jupiter starts at its aphelion, across the Sun from it.
    """
    simulation = rebound.Simulation()
    simulation.units = ("yr", "AU", "Msun")
    simulation.add(m=1)
    simulation.add(m=9.546e-4, a=5.203, e=0.048, f=math.pi)
    simulation.add(a=a, e=e, primary=simulation.particles[0])
    simulation.N_active = 2
    simulation.move_to_com()
    simulation.integrator = "whfast"
    simulation.dt = STEP
    sun, _, asteroid = simulation.particles
    eccentricities = []
    for _ in range(SAMPLES):
        simulation.steps(STEPS_PER_SAMPLE)
        eccentricities.append(asteroid.orbit(primary=sun).e)
    return statistics.pstdev(eccentricities)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--orbit", nargs=2, type=float, metavar=("A", "E"))
    source.add_argument("--table", type=argparse.FileType(), help="a CSV file with the columns a and e")
    arguments = parser.parse_args()
    if arguments.table:
        orbits = [(float(row["a"]), float(row["e"])) for row in csv.DictReader(arguments.table)]
    else:
        orbits = [arguments.orbit]
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["a", "e", "variation"])
    table.writerows([a, e, variation(a, e)] for a, e in orbits)


if __name__ == "__main__":
    main()
