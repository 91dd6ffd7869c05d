"""A simple detector: a calorimeter with finite cells and resolution, a tracker, and jets made from the cells."""

import numpy as np
import pythia8mc

ETA_LIMIT = 2.5
TOWER_MIN_PT, TRACK_MIN_PT, TRACK_EFFICIENCY = 1.0, 0.5, 0.9
PHOTON, ELECTRON, MUON = 22, 11, 13

Columns = dict[str, np.ndarray]


def towers(event: pythia8mc.Event, cells: int, rng: np.random.Generator) -> Columns:
    """The towers with over 1 GeV, hardest first, of a calorimeter with so many cells along each of eta and phi.

    Each has its pt, eta and phi, the electromagnetic share of its pt, and the number of tracks that point at it.
    """
    visible = [p for p in event.particles() if p.isFinal() and p.isVisible() and abs(p.eta()) < ETA_LIMIT]
    pt, eta, phi, species, charged = np.array([(p.pT(), p.eta(), p.phi(), p.idAbs(), p.isCharged()) for p in visible]).T
    row = ((eta / ETA_LIMIT + 1) / 2 * cells).astype(int)
    column = ((phi / np.pi + 1) / 2 * cells).astype(int) % cells
    hit, cell_of = np.unique(row * cells + column, return_inverse=True)
    cell_eta = ((hit // cells + 0.5) / cells * 2 - 1) * ETA_LIMIT
    cell_phi = ((hit % cells + 0.5) / cells * 2 - 1) * np.pi

    def measure(absorbed: np.ndarray, stochastic: float, constant: float) -> np.ndarray:
        """The pt in each cell. The relative error of an energy E is hypot(stochastic / sqrt(E), constant)."""
        true = np.bincount(cell_of, pt * absorbed)
        return rng.normal(true, np.sqrt(stochastic**2 * true / np.cosh(cell_eta) + (constant * true) ** 2)).clip(0)

    is_em = np.isin(species, (PHOTON, ELECTRON))
    em = measure(is_em, 0.1, 0.01)
    total = em + measure(~is_em & (species != MUON), 0.5, 0.03)
    tracks = np.bincount(cell_of, charged * (pt > TRACK_MIN_PT) * (rng.random(len(pt)) < TRACK_EFFICIENCY))
    kept = np.argsort(-total)[: np.count_nonzero(total > TOWER_MIN_PT)]
    columns = {"pt": total, "eta": cell_eta, "phi": cell_phi, "em": em / total.clip(TOWER_MIN_PT), "tracks": tracks}
    return {name: column[kept] for name, column in columns.items()}


def jets(towers: Columns, radius: float, min_pt: float, max_eta: float) -> Columns:
    """Anti-kt jets of the towers, hardest first: pt, eta, phi and mass."""
    pt, eta, phi = towers["pt"], towers["eta"], towers["phi"]
    event = pythia8mc.Event()
    for momentum in (pt * [np.cos(phi), np.sin(phi), np.sinh(eta), np.cosh(eta)]).T.tolist():
        event.append(PHOTON, 1, 0, 0, *momentum)  # a tower counts as a massless particle
    finder = pythia8mc.SlowJet(-1, radius, min_pt, ETA_LIMIT, 1)
    finder.analyze(event)
    found = [(p.pT(), p.eta(), p.phi(), max(p.mCalc(), 0)) for p in map(finder.p, range(finder.sizeJet()))]
    columns = np.array([jet for jet in found if abs(jet[1]) < max_eta]).reshape(-1, 4).T
    return dict(zip(("pt", "eta", "phi", "mass"), columns, strict=True))
