"""Command lines that run a command in a container. Each such command imports this module, so it imports little."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hpcdl.cluster.binding import gpu_vendor

_HOST_VARIABLES = re.compile(
    r"(PATH|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONHOME|PYTHONPATH|VIRTUAL_ENV|CONDA_\w+|BASH_ENV|ENV|_)$"
)
# Runtimes differ in whether the image's variables or the host's win, so those that must are set again inside.
_ENTER = """
for name in ${!HPCDL_SET_*}; do export "${name#HPCDL_SET_}=${!name}"; unset "$name"; done
export PYTHONPATH=$HPCDL_PYTHONPATH${PYTHONPATH:+:$PYTHONPATH}
cd "$1" || exit 127
shift
"""
_SIGNALS = 'signals="HUP INT QUIT TERM USR1 USR2 ALRM URG XCPU"'
# Apptainer unmounts the image when its first process ends. A warning may end a shell while its program still saves, so
# after a signal this one stays until all that have inherited its pipe are gone.
_WAIT_FOR_CHILDREN = f"""{_SIGNALS}
trap signalled=1 $signals
exec {{pipe}}> >(trap '' $signals; read -r _); reader=$!
"$@"; code=$?
trap '' $signals; exec {{pipe}}>&-
[ -z "$signalled" ] || wait $reader
exit $code
"""
# Podman's containers are not its children. It signals only their first process, and leaves them running when killed.
_FOLLOW_PODMAN = f"""{_SIGNALS}
podman=$1; shift
set -m; "$@" <&0 & group=$!
(while kill -0 $podman && kill -0 -- -$group; do sleep 0.5; done; kill -KILL -- -$group) </dev/null &>/dev/null &
set +m
for signal in $signals; do trap "kill -$signal -- -$group; woken=1 signalled=1" $signal; done
woken=1; while [ "$woken" ]; do woken=; wait $group 2>/dev/null; code=$?; done
while [ "$signalled" ] && kill -0 -- -$group 2>/dev/null; do sleep 0.1; done
exit $code
"""


@dataclass(frozen=True)
class Container:
    runtime: str
    program: str
    image: str
    arguments: Sequence[str]
    """The site's `container_args`."""
    folders: Sequence[str]
    """The folders to mount under their own paths."""

    def command(
        self, argv: Sequence[str], environ: Mapping[str, str], forced: Collection[str], python_path: str
    ) -> tuple[list[str], dict[str, str]]:
        """What to start on the host, and in which environment. The `forced` variables win over the image's."""
        added = {f"HPCDL_SET_{name}": environ[name] for name in forced if name in environ and name != "PYTHONPATH"}
        added["HPCDL_PYTHONPATH"] = python_path
        outside = {name: value for name, value in environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")} | added
        vendor = gpu_vendor(environ)
        if self.runtime == "shifter":
            # It mounts the centre's file systems by itself, and refuses volumes on top of them.
            start = [self.program, f"--image={self.image}", *self.arguments, "--"]
            script = 'exec "$@"'
        elif self.runtime == "podman-hpc":
            start = [self.program, "run", "--rm", "--interactive", "--entrypoint=", *["--gpu"] * bool(vendor)]
            start += ["--network=host", "--ipc=host", "--pid=host", *self._mounts()]
            # Only the names, so that no value shows in the list of processes.
            start += [f"--env={name}" for name in outside if name.isidentifier() and not _HOST_VARIABLES.match(name)]
            start += [*self.arguments, self.image]
            script, argv = _FOLLOW_PODMAN, [str(os.getpid()), *argv]
        else:
            gpus = {"nvidia": ["--nv"], "amd": ["--rocm"]}.get(vendor or "", [])
            start = [self.program, "--quiet", "exec", *gpus, *self._mounts(), *self.arguments, self.image]
            script = _WAIT_FOR_CHILDREN
        return [*start, "bash", "-c", _ENTER + script, "container", os.getcwd(), *argv], outside

    def _mounts(self) -> list[str]:
        """The --mount options. Their value is a line of CSV, so it takes any path, unlike --bind and --volume."""
        quoted = [folder.replace('"', '""') for folder in outermost(self.folders) if os.path.exists(folder)]
        return [word for path in quoted for word in ("--mount", f'type=bind,"source={path}","destination={path}"')]


def outermost(folders: Collection[str]) -> list[str]:
    """The folders that do not lie in another of them."""
    kept: list[str] = []
    for folder in sorted(set(folders), key=lambda folder: folder.split("/")):
        if not kept or not folder.startswith(kept[-1] + "/"):
            kept.append(folder)
    return kept
