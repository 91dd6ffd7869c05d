"""Errors that are shown as a message, never as a traceback."""

import difflib
from collections.abc import Iterable

DAMAGED_COPY = "the staged copy has been damaged"
"""Words in a command's output that make its job stage the data again."""


class HpcdlError(Exception):
    """A problem that the user can fix. The message names the file, the place and the cause."""


class MissingInput(HpcdlError):
    """A file or folder that a step reads does not exist."""


def suggest(word: object, known: Iterable[object], *, most: int = 12) -> str:
    """The end of a sentence about an unknown `word`: the nearest right spelling, or else the choices."""
    names = [str(name) for name in known]
    by_lower_case = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower_case, n=1):
        return f"; did you mean '{by_lower_case[nearest[0]]}'?"
    if not names:
        return "; there are none"
    return f"; choose from {', '.join(names[:most])}{', …' if len(names) > most else ''}"
