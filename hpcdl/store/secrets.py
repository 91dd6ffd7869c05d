"""The values of a run's hidden variables, in the one file of the run that only its owner can read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from hpcdl.store.atomic import write_record
from hpcdl.store.records import Record

HIDDEN = "<hidden>"

_SHORTEST = 6
"""Shorter values are not masked. One such as a number of threads would be found all over a log."""


class Secrets(Record):
    values: dict[str, str] = Field(default_factory=dict)
    former: list[str] = Field(default_factory=list)
    """Values of earlier plans, which their logs may hold."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """The run's secrets. Empty if it has none, or belongs to someone else."""
        with suppress(PermissionError):
            return cls.read(path) or cls()
        return cls()

    def store(self, path: Path) -> None:
        if self.values or self.former:
            write_record(path, self.model_dump(), private=True)

    def replaced_by(self, values: dict[str, str]) -> "Secrets":
        return Secrets(values=values, former=sorted({*self.former, *self.values.values()} - {*values.values()}))

    @cached_property
    def pattern(self) -> re.Pattern[str] | None:
        """A pattern that finds the values in text. None if all are too short for that, or are the paths of files."""
        values = [value for value in (*self.values.values(), *self.former) if not _is_path(value)]
        parts = {line.strip() for value in values for line in value.splitlines() if len(line.strip()) >= _SHORTEST}
        return re.compile("|".join(map(re.escape, sorted(parts, key=len, reverse=True)))) if parts else None

    def hide(self, text: str) -> str:
        return self.pattern.sub(HIDDEN, text) if self.pattern else text

    def hide_in(self, value: Any) -> Any:
        """Masks the hidden values throughout a value that was read from JSON."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide_in(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.hide_in, value))
        if isinstance(value, int | float) and self.hide(str(value)) == HIDDEN:
            return HIDDEN
        return self.hide(value) if isinstance(value, str) else value

    def hide_in_pieces(self, pieces: Iterator[str]) -> Iterator[str]:
        """Masks a text that is too long to hold at once. A value may begin in one piece and end in the next."""
        held = next(pieces, "")
        for piece in pieces:
            held += piece
            cut = max(0, len(held) - max(map(len, (*self.values.values(), *self.former)), default=0))
            for found in self.pattern.finditer(held) if self.pattern else ():
                cut = found.end() if found.start() < cut < found.end() else cut
            yield self.hide(held[:cut])
            held = held[cut:]
        yield self.hide(held)


def _is_path(value: str) -> bool:
    return all(part.startswith("/") for part in value.split(os.pathsep)) and os.path.exists(value.split(os.pathsep)[0])
