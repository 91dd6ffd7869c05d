"""Finds the ionic steps in VASP's output, so that ASE can parse some of them without reading those before."""

import io
import mmap
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class VaspFormat:
    """One of VASP's two output files. Each is a header that is followed by the ionic steps."""

    kind: str
    ase_name: str
    ending: str
    """The text near the end of the file that shows that VASP has finished."""
    header_end: bytes
    """A pattern whose match ends where the first step begins."""
    step_end: bytes
    """A pattern whose match ends where a step does."""
    footer: bytes = b""

    def step_offsets(self, path: Path) -> list[int]:
        """The byte at which each step begins, and then the one at which the last ends."""
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            starts = [match.end() for match in [re.search(self.header_end, content)] if match]
            return starts and starts + [match.end() for match in re.compile(self.step_end).finditer(content, starts[0])]

    def excerpt(self, path: Path, offsets: list[int], steps: range) -> io.StringIO:
        """A file in memory that has the header and only these steps."""
        with open(path, "rb") as file:
            header = file.read(offsets[0])
            file.seek(offsets[steps.start])
            content = header + file.read(offsets[steps.stop] - offsets[steps.start]) + self.footer
        text = io.StringIO(content.decode(errors="replace"), newline=None)
        text.name = str(path)  # ASE looks beside an OUTCAR for the constraints
        return text


OUTCAR = VaspFormat(
    "VASP's OUTCAR",
    "vasp-out",
    "General timing and accounting",
    header_end=rb"Iteration.*\n",
    step_end=rb"FREE ENERGIE OF THE ION-ELECTRON SYSTEM(?:.*\n){5}",
)
VASPRUN = VaspFormat(
    "VASP's XML",
    "vasp-xml",
    "</modeling>",
    header_end=rb"(?=<calculation\b)",
    step_end=rb"</calculation>",
    footer=b"</modeling>",
)
