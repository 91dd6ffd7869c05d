"""The commands of a job script, which are the same on every scheduler."""

import shlex
import sys
from pathlib import Path

from hpcdl.cluster import datawarp
from hpcdl.cluster.mpi import bundled_mpiexec
from hpcdl.cluster.providers.base import JobRequest
from hpcdl.spec.site import Site


def script_body(site: Site, request: JobRequest) -> str:
    """The lines of a job script that follow the directives."""
    lines = [f"exec >>{quote(request.folder / 'job.log')} 2>&1", "set -e"]
    lines += _search_path(site, request.folder)
    lines += datawarp.commands(site, request)
    if any("HPCDL_PATH" in part for part in site.setup):
        lines.append(f"HPCDL_PATH={_own_folders(site, request.folder)}")
    lines += [part.rstrip("\n") for part in site.setup]
    lines.append(" ".join(["exec", *map(quote, request.command)]))
    return "\n".join(lines) + "\n"


def quote(word: str | Path) -> str:
    """A word quoted for the shell on one line, as LSF reads a `#BSUB` line anywhere in a script, even within quotes."""
    return shlex.quote(str(word)).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")


def _own_folders(site: Site, folder: Path) -> str:
    """The folders that the script puts first in PATH. A `setup` that loads another Python can put them back."""
    hides_wheel = site.mpi == "system" and bundled_mpiexec()
    return ":".join(map(quote, [*[folder / "site-mpi"] * bool(hides_wheel), Path(sys.executable).parent]))


def _search_path(site: Site, folder: Path) -> list[str]:
    python_folder = quote(Path(sys.executable).parent)
    if site.mpi == "bundled" or not bundled_mpiexec():
        # A job inherits the PATH of the job that submitted it, so a long chain must not add to it each time.
        return [f'export PATH={python_folder}:"${{PATH#{python_folder}:}}"']
    links = quote(folder / "site-mpi")
    return [
        "# The mpich wheel's commands lie beside python. Links to the site's own go before them.",
        f"mkdir -p {links}",
        "for tool in mpiexec mpirun mpicc mpicxx; do",
        f'  own=$(type -aP $tool | grep -vxF {python_folder}/$tool | grep -v "/site-mpi/$tool$" | head -n 1)',
        f'  [ -z "$own" ] || ln -sf "$own" {links}',
        "done",
        f'export PATH={_own_folders(site, folder)}:"$PATH"',
    ]
