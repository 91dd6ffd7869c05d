"""The samples at the end of a series whose later fields lie past its last row. With `like`, forecasts start there."""

from collections.abc import Collection
from dataclasses import dataclass

from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.manifest import StoredTime

FORECAST = "@forecast"
"""The suffix after a split's name for the folder of these samples."""


@dataclass(frozen=True)
class SeriesEnd:
    """How a series is continued past its end: its last row is repeated, and clocks move on by the usual step."""

    last_rows: dict[str, int]
    """For each stored field that can be absent, the last row that sample i reads, less i."""
    step_seconds: float | None
    uneven: bool

    @classmethod
    def of(cls, recipe: Recipe, static: Collection[str], time: StoredTime | None) -> "SeriesEnd":
        step = time["step"] * time["seconds"][0] if time and "step" in time and "seconds" in time else None
        ends: dict[str, int] = {}
        for name, spec in recipe.fields.items():
            parents = [ends[other] for other in spec.from_ if other in ends]
            if parents or (spec.source and name not in static) or (spec.clock and not step):
                ends[name] = max(parents, default=0) + spec.shift + (spec.window or 1) - 1
        stored = {name: end for name, end in ends.items() if recipe.fields[name].store}
        return cls(stored, step, bool(time and time.get("uneven")))

    @property
    def rows_needed(self) -> int:
        """How many rows must follow a sample's own, so that at least one field is whole."""
        return max(0, min(self.last_rows.values(), default=0))
