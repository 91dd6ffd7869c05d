"""Runs on a command's own node, and replaces itself with the command in the step's software.

Only here are the command's GPUs, data and variables all known. It needs only the standard library.
"""

import os
import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcdl.cluster.containers import Container
from hpcdl.store.atomic import read_record

OWN_VARIABLES = "HPCDL_OWN_VARIABLES"
"""The variable that lists the names of the command's own variables."""
RECEIVED, IMAGE = "received", "image"
"""In a node's copy of the software, RECEIVED holds the files as they arrived, and IMAGE is one of those."""

_LAUNCH_VARIABLES = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_|\w+_NUM_THREADS$|\w+_VISIBLE_DEVICES$|ZE_AFFINITY_MASK"
)


def node_copy(staged: Mapping[str, Any], node: str | None = None) -> Path:
    """The folder that holds a node's copy of the software. By default, this node's."""
    own = (node or os.environ.get("HPCDL_NODE") or staged["first_node"]) if staged["per_node"] else ""
    return Path(staged["folder"], own, "software")


def places_in(root: Path, staged: Mapping[str, Any]) -> dict[str, str]:
    """Maps each folder that was staged to its copy under `root`."""
    return {original: str(root / name) for original, name in staged["places"].items()}


def moved(path: str, places: Mapping[str, str]) -> str | None:
    """The new place of a path that is, or lies in, one of the `places`."""
    return next((new + path[len(old) :] for old, new in places.items() if f"{path}/".startswith(f"{old}/")), None)


def main(description: str, *words: str) -> None:
    software = read_record(Path(description))
    if software is None:
        sys.exit(f"hpcdl: {os.uname().nodename} cannot see {description}")
    staged, places = software.get("staged"), {}
    if staged:
        places = places_in(node_copy(staged), staged)

    def on_node(path: str) -> str:
        return moved(path, places) or path

    argv = [on_node(software["python"]) if word == software["own_python"] else word for word in words]
    environ = dict(os.environ)
    own = environ.pop(OWN_VARIABLES, "").split()
    python_path = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    python_path = [entry for entry in python_path if entry not in software["hide_python_path"]]
    python_path = [on_node(entry) for entry in (*python_path, *software["python_path"])]
    if container := software["container"]:
        folders = [os.getcwd(), *(environ[name] for name in ("HPCDL_DATA", "TMPDIR") if environ.get(name))]
        if staged:
            folders.append(str(node_copy(staged)))
            if staged["image"]:
                container["image"] = str(node_copy(staged) / RECEIVED / IMAGE)
        container["folders"] += [
            path for folder in folders for path in (folder, os.path.realpath(folder)) if path != "/"
        ]
        forced = {*own, *software["forced"], *filter(_LAUNCH_VARIABLES.match, environ)}
        argv, environ = Container(**container).command(argv, environ, forced, os.pathsep.join(python_path))
    else:
        environ.pop("PYTHONHOME", None)
        environ |= {name: value for name, value in software["activated"].items() if name not in own}
        environ["PYTHONPATH"] = os.pathsep.join(python_path)
        for name in {"PATH", "LD_LIBRARY_PATH"} & environ.keys():
            environ[name] = os.pathsep.join(map(on_node, environ[name].split(os.pathsep)))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environ)
    except OSError as error:
        sys.stderr.write(f"cannot start {argv[0]} on {os.uname().nodename}: {error.strerror}\n")
        sys.exit(127)
