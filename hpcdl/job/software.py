"""Readies a step's venv, conda environment or container, once in each job."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.cluster.commands import Invocation, run
from hpcdl.cluster.containers import Container, outermost
from hpcdl.cluster.providers.base import Unanswered
from hpcdl.errors import HpcdlError, suggest
from hpcdl.job.launcher import Launcher
from hpcdl.job.setup import run_setup
from hpcdl.job.software_archive import CODE
from hpcdl.spec.software import Software
from hpcdl.store.atomic import read_record, write_record

_ENTER = "import sys; sys.path.append(sys.argv[1]); from hpcdl.job.enter_software import main; main(*sys.argv[2:])"
_PACKAGE = Path(__file__).parents[1]
_IMAGE_FOLDERS = ("bin", "etc", "lib", "lib64", "sbin", "usr", "dev", "proc", "sys")
_MOST_MOUNTS = 32
_DESCRIPTION = "software.json"
_SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD", "PYTHONPATH")
_HOST_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME", *_SHELL_VARIABLES)


def use_software(
    launcher: Launcher, software: Software, folder: Path, visible: Iterable[Path], env: Collection[str], log: Path
) -> None:
    """Sets the software that `launcher.in_software` uses. It follows the step's `setup`, which may load a runtime.

    `folder` is the workflow's. A container also gets the paths in `visible`, and the step's variables named in `env`.
    """
    environ, code = launcher.process_context.environ, launcher.scratch / CODE
    # A folder that holds hpcdl alone, so that none of the packages beside it come along.
    code.mkdir(exist_ok=True)
    (code / "hpcdl").unlink(missing_ok=True)
    (code / "hpcdl").symlink_to(_PACKAGE.resolve())
    description = _own_environment(launcher)
    description.update(python="python3", prefix=None)
    path = software.locate(folder, launcher.site.container_runtime)
    if software.container:
        folders = _folders_to_mount([folder, launcher.scratch, _PACKAGE, *visible])
        program = _find_runtime(launcher.site.container_runtime, environ)
        image, arguments = str(path or software.container), launcher.site.container_args
        by_setup = {name for name in launcher.added_by_step() if name.isidentifier()} - {*_HOST_VARIABLES}
        description |= {
            "container": vars(Container(launcher.site.container_runtime, program, image, arguments, folders)),
            "forced": sorted({*env, *by_setup}),
            "hide_python_path": os.environ.get("PYTHONPATH", "").split(os.pathsep),
        }
    else:
        prefix = path or _find_conda_environment(software.conda or "", environ, launcher.site.command_timeout)
        activated = run_setup(
            launcher, _activation(prefix, bool(software.conda)), {}, log, f"activating {prefix}"
        ).environ
        description["python_path"] += filter(None, activated.get("PYTHONPATH", "").split(os.pathsep))
        changed = {name: value for name, value in activated.items() - environ.items() if name not in _SHELL_VARIABLES}
        description |= {"prefix": str(prefix), "activated": changed}
    file = launcher.scratch / _DESCRIPTION
    write_record(file, description, private=True)
    launcher.software = entering(sys.executable, _PACKAGE.parent, file)


def entering(python: str, code: Path, description: Path) -> list[str]:
    """The words that start a command in the described software. `code` is the folder that holds hpcdl's package."""
    return [python, "-I", "-S", "-c", _ENTER, str(code), str(description)]


def description_of(launcher: Launcher) -> dict[str, Any]:
    """What `enter_software` needs to know of the software that the launcher's commands run in."""
    return read_record(launcher.scratch / _DESCRIPTION) or _own_environment(launcher)


def _own_environment(launcher: Launcher) -> dict[str, Any]:
    pythons = {"own_python": sys.executable, "python": sys.executable, "prefix": sys.prefix}
    search_path = {"python_path": [str(launcher.scratch / CODE)], "hide_python_path": []}
    return {**pythons, **search_path, "container": None, "activated": {}}


def _activation(prefix: Path, is_conda: bool) -> str:
    """Shell lines that do what `conda activate` or a venv's `activate` does, without needing conda in the job."""
    variables = {"CONDA_PREFIX" if is_conda else "VIRTUAL_ENV": str(prefix)}
    if is_conda:
        with suppress(FileNotFoundError):
            variables |= json.loads((prefix / "conda-meta" / "state").read_bytes()).get("env_vars", {})
    lines = [f'PATH={shlex.quote(str(prefix / "bin"))}:"$PATH"']
    lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()]
    scripts = sorted(prefix.glob("etc/conda/activate.d/*.sh")) if is_conda else []
    return "\n".join([*lines, "set +ea", *(f"source {shlex.quote(str(script))}" for script in scripts)])


def _find_conda_environment(name: str, environ: Mapping[str, str], timeout: float) -> Path:
    tools = (environ.get("CONDA_EXE"), environ.get("MAMBA_EXE"), "conda", "mamba", "micromamba")
    programs = dict.fromkeys(filter(None, (shutil.which(tool, path=environ.get("PATH")) for tool in tools if tool)))
    known: dict[str, Path] = {}
    for program in programs:
        with suppress(Unanswered, ValueError, KeyError):
            for listed in json.loads(run(Invocation([program, "env", "list", "--json"]), timeout, environ).out)["envs"]:
                is_root = any(Path(listed, folder).is_dir() for folder in ("condabin", "envs"))
                known.setdefault("base" if is_root else Path(listed).name, Path(listed))
        if name in known:
            return known[name]
    if not programs:
        raise HpcdlError(f"software: the job has no conda to look up '{name}'; load it in setup, or give the path")
    raise HpcdlError(f"software: there is no conda environment '{name}'{suggest(name, known)}")


def _find_runtime(runtime: str, environ: Mapping[str, str]) -> str:
    for name in (runtime, *["singularity"] * (runtime == "apptainer")):
        if program := shutil.which(name, path=environ.get("PATH")):
            return program
    raise HpcdlError(f"software: the job has no {runtime}; load it in setup, or set the site's container_runtime")


def _folders_to_mount(paths: Iterable[Path]) -> list[str]:
    """Each path's folder, as it is spelt and where its links lead. Very many are replaced by those above them."""
    forms = {Path(form) for path in paths for form in (os.path.abspath(path), os.path.realpath(path))}
    folders = {form if len(form.parts) < 3 or form.is_dir() else form.parent for form in forms}
    # Mounting the host's /usr would hide the image's, but a folder deep within it hides nothing that matters.
    kept = [
        str(one) for one in folders if len(one.parts) > (4 if one.parts[1:2] and one.parts[1] in _IMAGE_FOLDERS else 1)
    ]
    while len(kept := outermost(kept)) > _MOST_MOUNTS and (depth := max(one.count("/") for one in kept)) > 2:
        kept = [os.path.dirname(one) if one.count("/") == depth else one for one in kept]
    return kept
