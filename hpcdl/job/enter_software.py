"""Runs on a command's own node, and replaces itself with the command in the step's software.

Only here are the command's GPUs, data and variables all known. It needs only the standard library.
"""

import os
import re
import signal
import sys
from pathlib import Path

from hpcdl.cluster.containers import Container
from hpcdl.store.atomic import read_record

OWN_VARIABLES = "HPCDL_OWN_VARIABLES"
"""Lists the names of the command's own variables."""

_OF_THE_LAUNCH = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_|\w+_NUM_THREADS$|\w+_VISIBLE_DEVICES$|ZE_AFFINITY_MASK"
)


def main(description: str, *words: str) -> None:
    software = read_record(Path(description))
    if software is None:
        sys.exit(f"hpcdl: {os.uname().nodename} cannot see {description}")
    argv = ["python3" if word == software["own_python"] else word for word in words]
    environ = dict(os.environ)
    own = environ.pop(OWN_VARIABLES, "").split()
    python_path = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    python_path = [entry for entry in python_path if entry not in software["hide_python_path"]] + software[
        "python_path"
    ]
    if container := software["container"]:
        folders = [os.getcwd(), *(environ[name] for name in ("HPCDL_DATA", "TMPDIR") if environ.get(name))]
        container["folders"] += [
            path for folder in folders for path in (folder, os.path.realpath(folder)) if path != "/"
        ]
        forced = {*own, *software["forced"], *filter(_OF_THE_LAUNCH.match, environ)}
        argv, environ = Container(**container).command(argv, environ, forced, os.pathsep.join(python_path))
    else:
        environ.pop("PYTHONHOME", None)
        environ |= {name: value for name, value in software["activated"].items() if name not in own}
        environ["PYTHONPATH"] = os.pathsep.join(python_path)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environ)
    except OSError as error:
        sys.stderr.write(f"cannot start {argv[0]} on {os.uname().nodename}: {error.strerror}\n")
        sys.exit(127)
