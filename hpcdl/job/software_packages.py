"""The packages that hpcdl's own code needs in a step's software, and the line that installs those that are missing."""

import re
import sys
from collections.abc import Sequence

from hpcdl.job.launcher import Launcher
from hpcdl.job.slots import Slot
from hpcdl.spec.software import Software
from hpcdl.steps.commands import Command
from hpcdl.steps.job import StepFailed

BASE_MODULES = ("numpy", "h5py", "xxhash", "pydantic")
FRAMEWORK_MODULES = {"torch": ("zmq", "torch"), "keras": ("zmq", "tensorflow", "keras", "mpi4py")}

_PACKAGES = {"zmq": "pyzmq", "yaml": "PyYAML", "google_crc32c": "google-crc32c", "ml_dtypes": "ml-dtypes"}
_SURVEY = (
    "import importlib.util, sys; "
    "print('python %d %d' % sys.version_info[:2], *[m for m in sys.argv[1:] if not importlib.util.find_spec(m)])"
)


def missing_modules(launcher: Launcher, name: str, modules: Sequence[str]) -> list[str]:
    """The modules that the commands' Python lacks on a node. Raises StepFailed if it is too old or cannot run."""
    log = launcher.scratch / "packages.log"
    log.unlink(missing_ok=True)
    command = Command([sys.executable, "-c", _SURVEY, *modules], str(log), timeout=launcher.site.start_timeout)
    exit = launcher.run_plain(launcher.in_software(command), Slot(0, [(launcher.resources.nodes[0], 1, None)]))
    answer = re.search(r"^python (\d+) (\d+)(.*)", log.read_text(errors="replace"), re.MULTILINE)
    if not (exit.ok and answer):
        raise StepFailed.of(exit, f"python3 of {name}", ours=False)
    if (int(answer[1]), int(answer[2])) < (3, 11):
        raise StepFailed(f"{name} has Python {answer[1]}.{answer[2]}, and hpcdl needs 3.11 or newer", final=True)
    return answer[3].split()


def require(launcher: Launcher, software: Software, modules: Sequence[str]) -> None:
    """Raises StepFailed naming all missing modules at once, since each try may cost a wait in the queue."""
    if missing := missing_modules(launcher, f"the {software}", modules):
        raise StepFailed(advice(software, missing, launcher.site.mpi == "bundled"), final=True)


def advice(software: Software, modules: Sequence[str], with_mpi: bool = False) -> str:
    packages = [_PACKAGES.get(module, module) for module in modules]
    line = " ".join([*packages, *["mpich"] * (with_mpi and "mpi4py" in modules)])
    python = f"{software.venv}/bin/python" if software.venv else "python"
    where = "" if software.venv else " in it"
    return f"the {software} lacks {', '.join(packages)}; install{where} with: {python} -m pip install {line}"


def explained(message: str, software: Software) -> str:
    """An error message, with the line to install if it is about a missing module, such as one that a reader needs."""
    found = re.search(r"No module named '(\w+)", message)
    return f"{message}\n{advice(software, [found[1]])}" if found else message
