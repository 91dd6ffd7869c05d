"""Checks that a file is not cut short, for the formats whose libraries would read it all the same."""

from pathlib import Path

from hpcdl.data.ragged import Ragged as Ragged
from hpcdl.data.readers.base import as_text
from hpcdl.errors import HpcdlError


def check_size(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise HpcdlError(f"it is truncated: its header describes {needed:,} bytes, and it has {size:,}")


def tail_of(path: Path, size: int = 1 << 16) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read()


def check_last_number(path: Path) -> None:
    """Raises if text seems to be cut inside its last number.

    It does if there is no final line break, and the number has fewer digits than the one above it.
    """
    if not (tail := tail_of(path))[-1:].isspace():
        *_, above, last = [b"", *(line.split()[-1].lstrip(b"-") for line in tail.splitlines() if line.strip())]
        if (b"." in above and b"." not in last) or len(last.split(b".")[-1]) < len(above.split(b".")[-1]):
            raise HpcdlError(
                f"it seems truncated inside its last value, '{as_text(last)}'; if it is whole, end it with a line break"
            )
