"""Runs once on each node: receives the software's archive and image as data is received, and unpacks the archive.

Its argument is the description that `enter_software` will read. It exits as `hpcdl.data.staging` does.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcdl.data.staging.nodes import Nodes, StagingStopped
from hpcdl.data.staging.stage import stage
from hpcdl.errors import HpcdlError
from hpcdl.job.enter_software import RECEIVED, moved, node_copy, places_in
from hpcdl.job.software_archive import base_python
from hpcdl.store.atomic import read_record

ARCHIVE = "software.tar"

_LONGEST_SHEBANG = 127


def main(description: str) -> int:
    staged = (read_record(Path(description)) or {})["staged"]
    root = node_copy(staged)
    try:
        nodes = Nodes(int(os.environ.get("WORLD_SIZE", "1")))
        with nodes.failing_together():
            root.mkdir(0o700, parents=True, exist_ok=True)
        summary = stage(nodes, Path(staged["source"]), root / RECEIVED, staged["capacity"], True)
        nodes.set_deadline(f"unpacking the software in {root}", (root / RECEIVED / ARCHIVE).stat().st_size)
        with nodes.failing_together():
            _unpack(root, staged)
    except StagingStopped as stop:
        return stop.report()
    sys.stderr.write(f"{summary}\n" if nodes.rank == 0 else "")
    return 0


def _unpack(root: Path, staged: Mapping[str, Any]) -> None:
    _run("tar", "--extract", "--no-same-owner", "--file", str(root / RECEIVED / ARCHIVE), "--directory", str(root))
    (root / RECEIVED / ARCHIVE).unlink()
    places = places_in(root, staged)
    for prefix, name in staged["prefixes"].items():
        copy = root / name
        if home := moved(str(base_python(Path(prefix))), places):
            settings = (copy / "pyvenv.cfg").read_text().splitlines()
            lines = [f"home = {home}", *(line for line in settings if not re.match(r"\s*home\s*=", line, re.I))]
            (copy / "pyvenv.cfg").unlink()  # it may be a link to the original
            (copy / "pyvenv.cfg").write_text("\n".join([*lines, ""]))
        if not (copy / "bin").is_symlink():
            for script in copy.glob("bin/*"):
                _move_interpreter(script, places)
    # A tier that is mounted with noexec shows here, and not in the step's commands.
    _run(moved(staged["python"], places) or staged["python"], "-I", "-S", "-c", "")


def _move_interpreter(script: Path, places: Mapping[str, str]) -> None:
    """A script whose first line cannot hold the new path keeps the original interpreter, which is only slower."""
    if script.is_symlink() or not script.is_file():
        return
    with script.open("rb") as file:
        found = re.fullmatch(rb"#! *(\S+)(.*\n)", file.readline(4096))
        if not found or not (interpreter := moved(os.fsdecode(found[1]), places)):
            return
        line, rest = b"#!" + os.fsencode(interpreter) + found[2], file.read()
    if len(line) <= _LONGEST_SHEBANG and not re.search(r"\s", interpreter):
        script.write_bytes(line + rest)


def _run(*argv: str) -> None:
    """The watchdog of `Nodes` is the deadline."""
    result = subprocess.run(argv, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if result.returncode:
        cause = result.stderr.strip().partition("\n")[0]
        raise HpcdlError(f"{shlex.quote(argv[0])} exited with code {result.returncode}: {cause}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
