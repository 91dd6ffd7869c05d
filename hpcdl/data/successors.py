"""Finds the sample that comes a number of rows after each sample, in the same series."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hpcdl.data.manifest import Manifest
from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.data.dataset import Dataset

_DAYS = {"s": 1 / 86400, "sec": 1 / 86400, "second": 1 / 86400, "min": 1 / 1440, "minute": 1 / 1440, "h": 1 / 24}
_DAYS |= {"hr": 1 / 24, "hour": 1 / 24, "d": 1, "day": 1, "month": 30, "yr": 365, "year": 365}
_DAYS |= {"millisecond": 1e-3 / 86400, "microsecond": 1e-6 / 86400, "nanosecond": 1e-9 / 86400}
_UNEVENNESS = 0.01
# Thirds of a month, months, seasons and years are at least so long, and differ by so many days at most.
_SHORTEST_CALENDAR_STEP, _CALENDAR_DAYS = 9, 3.01


def successors(dataset: "Dataset", manifest: Manifest, rows: int) -> np.ndarray:
    """For each sample of the split, the index of the sample that has the same tile `rows` rows later, or -1."""
    files, places = dataset.origins(np.arange(len(dataset)))
    series: Any = manifest.get("series") or _file_by_file(dataset, manifest, files, places)
    tiles = series["tiles"]
    positions = _positions(series["runs"], files, places // tiles, rows) * tiles + places % tiles
    order = np.argsort(positions, kind="stable")

    def after(distance: int) -> np.ndarray:
        wanted = positions + distance * tiles
        found = order[np.searchsorted(positions[order], wanted).clip(max=len(order) - 1)]
        return np.where(positions[found] == wanted, found, -1)

    found = after(rows)
    if "time" in manifest and series["times"] != "ignore":
        for following in (after(1), found) if rows > 1 else (found,):
            _check_regular(dataset, manifest["time"]["name"], following, files)
    return found


def _file_by_file(dataset: "Dataset", manifest: Manifest, files: np.ndarray, places: np.ndarray) -> dict[str, Any]:
    """Makes up the `series` of an older manifest that lacks it. Each file is taken for a series of its own."""
    if "time" not in manifest and any("tile" in field for field in manifest["recipe"]["fields"].values()):
        raise HpcdlError(
            f"rollout: {dataset.path} does not say how many tiles a row has; convert it again with --force"
        )
    runs = [[[file, 0, int(places.max()) + 1]] for file in np.unique(files).tolist()]
    return {"tiles": manifest["time"]["tiles"] if "time" in manifest else 1, "times": "check", "runs": runs}


def _positions(runs: list[list[list[int]]], files: np.ndarray, rows: np.ndarray, apart: int) -> np.ndarray:
    """Numbers the rows of all runs, leaving `apart` numbers out between two runs."""
    number, file, first, count = np.array(
        [(n, *stretch) for n, run in enumerate(runs) for stretch in run if stretch[2]]
    ).T
    starts = np.cumsum(count) - count + number * apart
    longest = int((first + count).max())
    order = np.argsort(file * longest + first)
    stretch = order[np.searchsorted((file * longest + first)[order], files * longest + rows, side="right") - 1]
    return starts[stretch] + rows - first[stretch]


def _check_regular(dataset: "Dataset", name: str, following: np.ndarray, files: np.ndarray) -> None:
    """Raises if the steps differ in length. Times that stay the same or start again are ignored, as in a conversion."""
    earlier = np.flatnonzero(following >= 0)
    times = dataset.times(earlier)
    steps = dataset.times(following[earlier]) - times
    steps = -steps if (steps < 0).sum() > (steps > 0).sum() else steps
    if not (told := np.flatnonzero(steps > 0)).size:
        return
    shortest, longest = told[steps[told].argmin()], told[steps[told].argmax()]
    unit = (dataset.time_units or "").partition(" ")[0]
    days = _DAYS.get(unit.lower(), _DAYS.get(unit.lower().removesuffix("s"), 0) if len(unit) > 2 else 0)
    allowed = _UNEVENNESS * steps[shortest]
    if np.array_equal(times[told], times[told].astype(np.float32)) and np.any(times[told] % 1):
        allowed = max(allowed, 2 * float(np.spacing(np.abs(times[told]).max().astype(np.float32))))
    if steps[longest] * days >= _SHORTEST_CALENDAR_STEP:
        allowed = max(allowed, _CALENDAR_DAYS / days)
    if steps[longest] - steps[shortest] > allowed:
        one, other = (
            f"{f'{steps[at]:g} {unit}'.strip()} after {times[at]:.10g} in {dataset.files[files[earlier[at]]]}"
            for at in (shortest, longest)
        )
        raise HpcdlError(
            f"rollout: the time axis '{name}' is irregular, so the steps would differ in length: it moves by {one}, "
            f"but by {other}. Put the data on regular times, or convert with 'times: ignore' to count in rows"
        )
