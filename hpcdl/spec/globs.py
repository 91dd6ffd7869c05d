"""Finds the files that match a glob, in natural order."""

import glob
import os
import re
from functools import cache
from pathlib import Path

_MARKS_OF_A_RUN = ("plan.json", "leases")


def natural_key(text: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `run2` before `run10`."""
    return [(word, int(digits or -1), digits) for word, digits in re.findall(r"([^0-9]*)([0-9]*)", text)]


def find(pattern: str, base: Path) -> list[str]:
    """The matches as the pattern spells them: relative to `base` unless it is absolute.

    Leading parts that exist are taken as they are, so a folder called `run [old]` needs no escaping. `**` does
    not enter run directories, or a step would take its own outputs for new inputs.
    """
    parts = os.path.expanduser(pattern).split("/")
    literal = len(parts)
    while literal and not (base / ("/".join(parts[:literal]) or "/")).exists():
        literal -= 1
    escaped = "/".join([*map(glob.escape, parts[:literal]), *parts[literal:]])
    matches = glob.glob(escaped, root_dir=base, recursive=True)
    if "**" in parts:
        is_run = cache(lambda folder: all((base / folder / mark).exists() for mark in _MARKS_OF_A_RUN))
        matches = [match for match in matches if not any(map(is_run, _folders_below(match, literal)))]
    return sorted(matches, key=natural_key)


def _folders_below(match: str, depth: int) -> list[str]:
    parts = match.split("/")
    return ["/".join(parts[:end]) for end in range(depth + 1, len(parts))]
