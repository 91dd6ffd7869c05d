"""`simulate.py KIND SEED EVENTS CELLS FILE [SETTING ...]`: proton collisions from Pythia 8, as a ROOT tree.

KIND is `signal`, a pair of gluinos that decay to ten quarks, or `background`, jets from the strong force. Collisions
are made until EVENTS of them have passed the preselection. The calorimeter has CELLS by CELLS cells. Each SETTING is
a further line for Pythia.
"""

import sys
from collections.abc import Iterator
from itertools import islice

import awkward as ak
import numpy as np
import uproot

try:
    import pythia8mc
except ImportError:
    sys.exit("This example's simulator is missing: pip install --prefer-binary pythia8mc")

import detector

PROCESSES = {
    "signal": [
        "SUSY:gg2gluinogluino = on",
        "SLHA:file = gluino.slha",  # not the whole path, which Pythia would cut at a space
        "SLHA:verbose = 0",
    ],
    # Hard collisions are rare, so they are drawn more often than they happen, and get a smaller weight.
    "background": [
        "HardQCD:all = on",
        "PhaseSpace:pTHatMin = 600",
        "PhaseSpace:bias2Selection = on",
        "PhaseSpace:bias2SelectionPow = 4",
    ],
}
MAX_REJECTED = 10_000


def start_pythia(settings: list[str]) -> pythia8mc.Pythia:
    pythia = pythia8mc.Pythia("", False)
    for setting in ["Beams:eCM = 13000", "Print:quiet = on", "Random:setSeed = on", *settings]:
        if not pythia.readString(setting):
            sys.exit(f"Pythia does not understand the setting {setting!r}")
    if not pythia.init():
        sys.exit("Pythia could not start with these settings")
    return pythia


def preselected(pythia: pythia8mc.Pythia, cells: int, rng: np.random.Generator) -> Iterator[dict]:
    """Collisions with three large jets of over 200 GeV, one of them over 440 GeV, and over 2 TeV in small jets."""
    true_jets, rejected = pythia8mc.SlowJet(-1, 1.0, 160, detector.ETA_LIMIT), 0
    while (rejected := rejected + 1) <= MAX_REJECTED:
        # Most of the background has only two jets, which is quicker to see before the detector.
        if pythia.next() and true_jets.analyze(pythia.event) and true_jets.sizeJet() >= 3:
            towers = detector.towers(pythia.event, cells, rng)
            large = detector.jets(towers, radius=1.0, min_pt=200, max_eta=2.0)
            small = detector.jets(towers, radius=0.4, min_pt=30, max_eta=2.5)
            if len(large["pt"]) >= 3 and large["pt"][0] > 440 and small["pt"].sum() > 2000:
                rejected = 0
                yield {"Tower": towers, "Jet": small, "LargeJet": large, "weight": pythia.infoPython().weight()}
    sys.exit(f"{MAX_REJECTED:,} collisions in a row failed in Pythia or in the preselection")


def jagged(rows: list[detector.Columns]) -> ak.Array:
    columns = {name: np.concatenate([row[name] for row in rows]).astype("float32") for name in rows[0]}
    return ak.unflatten(ak.zip(columns), [len(row["pt"]) for row in rows])


def main(kind: str, seed: str, count: str, cells: str, path: str, *settings: str) -> None:
    number = 2 * int(seed) + (kind == "signal") + 1  # to Pythia, a seed of 0 means the time of day
    pythia = start_pythia([*PROCESSES[kind], f"Random:seed = {number}", *settings])
    events = list(islice(preselected(pythia, int(cells), np.random.default_rng(number)), int(count)))
    branches = {name: jagged([event[name] for event in events]) for name in ("Tower", "Jet", "LargeJet")}
    types = {name: branch.type.content for name, branch in branches.items()}
    weights = np.array([event["weight"] for event in events])
    with uproot.recreate(path) as file:
        # With a mean weight of 1 in every file, signal and background count equally in training.
        tree = file.mktree("Events", {**types, "weight": "float32"})
        tree.extend({**branches, "weight": (weights / weights.mean()).astype("float32")})


if __name__ == "__main__":
    main(*sys.argv[1:])
