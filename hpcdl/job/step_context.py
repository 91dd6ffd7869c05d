"""Gives a step's commands their surroundings: the workflow's folder, `env` and secrets, `setup`, `software`."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hpcdl.job.launcher import Launcher, ProcessContext
from hpcdl.job.setup import run_setup
from hpcdl.job.software import use_software
from hpcdl.job.software_packages import BASE_MODULES, FRAMEWORK_MODULES, require
from hpcdl.spec.framework import framework_of
from hpcdl.spec.references import texts_in
from hpcdl.spec.shell import compile_script
from hpcdl.spec.site import Site
from hpcdl.spec.software import Software
from hpcdl.spec.steps import CommandStep, ScriptStep, Step, TrainStep
from hpcdl.steps.job import StepFailed
from hpcdl.steps.kind import Kind
from hpcdl.store.records import Identity

log = logging.getLogger(__name__)


def software_of(step: Step, site: Site) -> Software | None:
    """The step's software, or else the site's. None stands for the environment that hpcdl runs in."""
    software = site.software if step.software is None else step.software
    return software if software and software.dump() else None


def enter_step(
    launcher: Launcher, kind: Kind[Any], identity: Identity, job_log: Path, on_setup: Callable[[], object]
) -> str:
    """Prepares the folder, variables and software of the step's commands. Returns a warning, or ""."""
    step, lookup = kind.step, kind.lookup()
    if not kind.folder.is_dir():
        raise StepFailed(f"the workflow's folder, {kind.folder}, cannot be seen from the job", final=True)
    os.chdir(kind.folder)
    shared = kind.environment(lookup, shared=True)
    launcher.process_context = ProcessContext(os.getcwd(), {**os.environ, "PWD": os.getcwd(), **shared})
    python_before = _python_on_path(launcher)
    if step.setup.strip():
        on_setup()
        script = compile_script(step.setup)
        launcher.process_context = run_setup(launcher, script.text, script.environment(lookup), job_log)
    if software := software_of(step, launcher.site):
        log.info("software: %s", software)
        visible = _paths_of(kind, identity) if software.container else ()
        use_software(launcher, software, kind.folder, visible, shared, job_log)
        if not isinstance(step, CommandStep):
            require(launcher, software, (*BASE_MODULES, *FRAMEWORK_MODULES.get(framework_of_step(kind) or "", ())))
    elif not isinstance(step, CommandStep) and (python := _python_on_path(launcher)) not in (
        python_before,
        sys.executable,
    ):
        warning = (
            f"setup activates {python}, but this step runs in hpcdl's own Python; name the environment in software"
        )
        log.warning("%s", warning)
        return warning
    return ""


def _python_on_path(launcher: Launcher) -> str | None:
    return shutil.which("python", path=launcher.process_context.environ.get("PATH"))


def _paths_of(kind: Kind[Any], identity: Identity) -> Iterator[Path]:
    """The paths that a container must see: the run, the step's inputs and data, and what its params and items name."""
    yield kind.run.path
    yield from filter(None, [kind.data()])
    for key in (*identity.lineage, *identity.extent):
        if key.startswith("the file "):
            yield kind.path(key.removeprefix("the file "))
    texts = {text for _, text in texts_in([kind.resolved.values, kind.resolved.items])}
    yield from (Path(text) for text in texts if text.startswith(("/", "../")) and os.path.exists(text))


def framework_of_step(kind: Kind[Any]) -> str | None:
    """The framework that a step trains with. None if it has none, or if only its model's folder would tell."""
    step = kind.step
    if trainings := [step.train] if isinstance(step, TrainStep) else kind.trainings:
        return framework_of(trainings[0], kind.folder)
    return "keras" if isinstance(step, ScriptStep) else None
