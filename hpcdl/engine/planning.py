"""From a user's files to a checked plan. Nothing here writes, apart from `store_code`."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpcdl.cluster.providers.here import held_allocation, site_here, site_of_allocation
from hpcdl.engine.requests import JobSpec, job_script, job_spec_of
from hpcdl.engine.resolve import resolve_own_keys
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError, MissingInput
from hpcdl.spec.check import Checked, check_workflow
from hpcdl.spec.document import Document, Place, Problem, read_document
from hpcdl.spec.hidden import check_secrets, hidden_variables, secret_variables
from hpcdl.spec.params import merge_overrides, parse_settings
from hpcdl.spec.references import BadReference, is_deferred, references_in, split_round
from hpcdl.spec.site import Site
from hpcdl.spec.site_files import default_site, load_site
from hpcdl.spec.validation import Mistakes
from hpcdl.spec.workflow import Workflow
from hpcdl.steps.kind import Kind
from hpcdl.steps.table import kind_for
from hpcdl.store.atomic import replacing
from hpcdl.store.hashes import hash_file, hash_value
from hpcdl.store.records import FrozenFunction, Plan, PlannedRepeat
from hpcdl.store.run_dir import RunDir
from hpcdl.store.secrets import Secrets
from hpcdl.usercode import with_local_imports


@dataclass(frozen=True)
class RunOptions:
    """What the user asked for."""

    path: Path
    """A workflow file, or a run directory to go on with."""
    site: str | None = None
    dir: Path | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    settings: Sequence[str] = ()
    steps: Sequence[str] = ()
    force: Sequence[str] = ()
    keep: Sequence[str] = ()
    here: bool = False
    dry: bool = False


@dataclass(frozen=True)
class Draft:
    """A checked plan that has not been stored yet."""

    run: Run
    job_specs: dict[str, JobSpec]
    """The jobs of the steps whose resources are known already."""
    code: dict[Path, tuple[str, str]]
    """For each place in the run's code folder, the file that is to be copied there and its hash."""


def draft_plan(options: RunOptions) -> Draft:
    """Reads and checks the user's files. Raises HpcdlError with every mistake that can be found before a run."""
    file, last = _source(options)
    document = read_document(file)
    overrides = merge_overrides(
        last.overrides if last else {}, options.params, parse_settings(options.settings, document)
    )
    stored = Secrets.load(RunDir(options.path).secrets).values if last else {}
    environ = {**os.environ, **stored, **(last.environ if last else {})}
    workflow = Workflow(document, Path(os.path.abspath(file)), overrides, environ)
    # A run goes on with the variables that it began with, but a secret may have been renewed.
    environ |= {name: os.environ[name] for name in secret_variables(workflow) & os.environ.keys()}
    hidden = {name: environ[name] for name in sorted(hidden_variables(workflow) & environ.keys())}
    checked = check_workflow(workflow)
    site_source = options.site or (last.site_source if last else None)
    site_source = site_source or (site_here() if options.here else default_site())
    site = site_of_allocation(site_source) if options.here else load_site(site_source, placeholders=options.dry)
    here = options.here and not site.is_local
    if here:
        held_allocation(site)
    if last:
        folder = RunDir(options.path)
    else:
        folder = RunDir(options.dir or Path(os.path.expanduser(site.run_root or "runs"), workflow.name))
    if not last and not options.dir:
        _check_same_project(folder, workflow)
    steps, force, keep = (_named(workflow, names) for names in (options.steps, options.force, options.keep))
    options = replace(options, steps=steps, force=force, keep=keep)
    plan = Plan(
        id=secrets.token_hex(6),
        name=workflow.name,
        file=str(workflow.file),
        file_from_run=os.path.relpath(workflow.file, folder.path),
        text=document.text,
        overrides=overrides,
        environ={name: value for name, value in _used_variables(document, environ).items() if name not in hidden},
        hidden=list(hidden),
        site=site.dump(),
        site_source=_absolute_if_path(site_source),
        needs={name: source.follows for name, source in workflow.steps.items()},
        repeats=_repeats(workflow),
        targets=_targets(options, workflow, _unfinished_targets(folder, last)),
        force=list(options.force),
        keep=list(options.keep),
        here=here,
    )
    run = Run(folder, plan)
    run.workflow, run.site, run.warnings = workflow, site, checked.warnings
    run.secrets = Secrets.load(folder.secrets).replaced_by(hidden)
    draft = Draft(run, {}, {})
    if problems := [*checked.problems, *check_secrets(workflow, plan.targets), *_fit_steps(draft, checked)]:
        raise Mistakes(document, [(place, run.secrets.hide(problem)) for place, problem in problems])
    plan.functions = {reference: _freeze(reference, workflow.folder, draft) for reference in sorted(checked.functions)}
    return draft


def store_code(draft: Draft) -> None:
    for place, (file, digest) in draft.code.items():
        copy = draft.run.dir.code / place
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as temporary:
                shutil.copyfile(file, temporary)
                if hash_file(temporary) != digest:
                    raise HpcdlError(f"{file} changed while the run was being started; run again")


def _source(options: RunOptions) -> tuple[Path, Plan | None]:
    """The workflow file, and the stored plan if the user named a run directory."""
    if not options.path.is_dir():
        return options.path, None
    last = Plan.read(RunDir(options.path).plan)
    if last is None and (options.path / "workflow.yaml").is_file():
        return options.path / "workflow.yaml", None
    if last is None:
        raise HpcdlError(f"{options.path} holds neither a run nor a workflow.yaml")
    if options.dir and RunDir(options.dir).path != RunDir(options.path).path:
        raise HpcdlError(f"{options.path} is a run directory already, so it takes no --dir")
    return RunDir(options.path).workflow_file(last), last


def _check_same_project(folder: RunDir, workflow: Workflow) -> None:
    """Raises if the folder holds another project's run of the same name, whose outputs would be mistaken."""
    stored = Plan.read(folder.plan)
    if stored and (other := folder.workflow_file(stored)).is_file() and not other.parent.samefile(workflow.folder):
        raise HpcdlError(f"{folder.path} is the run of {other}; give this workflow another name, or use --dir")


def _unfinished_targets(folder: RunDir, last: Plan | None) -> list[str]:
    """The targets of an unfinished run of only some steps, so that going on with it starts no others."""
    if last is None or last.targets == list(last.needs):
        return []
    run = Run(folder, last)
    run.load()
    return [] if all(map(run.is_done, last.targets)) else last.targets


def _absolute_if_path(site: str) -> str:
    return os.path.abspath(os.path.expanduser(site)) if "/" in site or site.endswith((".yaml", ".yml")) else site


def _used_variables(document: Document, environ: Mapping[str, str]) -> dict[str, str]:
    names = {name.removeprefix("env.") for _, name in references_in(document.data) if name.startswith("env.")}
    return {name: environ[name] for name in sorted(names) if name in environ}


def _named(workflow: Workflow, names: Sequence[str]) -> list[str]:
    return [step for name in names for step in workflow.named(name)]


def _repeats(workflow: Workflow) -> dict[str, PlannedRepeat]:
    first = [
        (source.round.repeat, source) for source in workflow.steps.values() if source.round and source.round.number == 1
    ]
    return {
        name: PlannedRepeat(
            steps={split_round(source.name)[0]: source.kind for holder, source in first if holder is repeat},
            rounds=repeat.spec.rounds,
            has_until=bool(repeat.spec.until),
        )
        for name, repeat in workflow.repeats.items()
    }


def _targets(options: RunOptions, workflow: Workflow, unfinished: list[str]) -> list[str]:
    if both := set(options.force) & set(options.keep):
        raise HpcdlError(f"step {both.pop()} cannot be both forced and kept")
    named = options.steps or unfinished
    wanted = workflow.with_upstream({*named, *options.force}) if named else workflow.steps
    return [name for name in workflow.steps if name in wanted]


def _fit_steps(draft: Draft, checked: Checked) -> Iterator[Problem]:
    """Fits each target to the site and looks for its inputs. Yields the problems, and fills in the draft."""
    run, targets = draft.run, set(draft.run.plan.targets)
    faulty = {place[:length] for place, _ in checked.problems for length in range(len(place) + 1)}
    for name, step in checked.steps.items():
        at = run.workflow.steps[name].place
        if name not in targets or at in faulty:
            continue
        resolved = resolve_own_keys(run, name, step, checked.values[name])
        resolved.items = checked.items.get(name)
        kind = kind_for(resolved, run.dir)
        try:
            job_spec = draft.job_specs[name] = job_spec_of(run, kind)
            if (job_spec.tier or job_spec.site.parsl) and not run.on_this_machine:
                job_script(run, job_spec)  # a burst buffer's directives cannot take every path, nor Parsl every request
        except HpcdlError as error:
            is_storage = "storage" in str(error) or (name in draft.job_specs and draft.job_specs[name].tier)
            yield (*at, "stage" if is_storage else "resources"), str(error)
        # After another step, a script without a suffix may be one that it builds.
        pinned = [script for script in kind.scripts() if name not in checked.late or Path(script).suffix]
        run.plan.scripts[name] = {script: hash_file(kind.path(script)) for script in pinned}
        if name not in checked.late:
            yield from _missing_inputs(kind, run.workflow)
            yield from _missing_software(kind, run.site, at)


def _missing_inputs(kind: Kind[Any], workflow: Workflow) -> Iterator[Problem]:
    source = workflow.steps[kind.resolved.name]
    if source.kind == "convert" and is_deferred(kind.resolved.spec):
        return
    try:
        kind.find_inputs()
    except (HpcdlError, BadReference) as error:
        key, _, problem = str(error).partition(": ")
        if key.partition(".")[0] not in source.data:
            key, problem = f"{source.kind}.files", str(error)
        if source.needs and isinstance(error, MissingInput):
            problem += "; if an earlier step makes it, name that step in after"
        yield (*source.place, *key.split(".")), problem


def _missing_software(kind: Kind[Any], site: Site, at: Place) -> Iterator[Problem]:
    """Checks a step's own software. A site's default is left to the job, as a dry run may be made elsewhere."""
    software = kind.step.software
    if software and not is_deferred(software.dump()):
        try:
            software.locate(kind.folder, site.container_runtime)
        except HpcdlError as error:
            yield (*at, "software"), str(error)


def _freeze(reference: str, folder: Path, draft: Draft) -> FrozenFunction:
    """Plans the copies of a function's file and local imports. They keep their relative places, so imports work."""
    name, _, function = reference.rpartition(":")
    files = with_local_imports(Path(os.path.normpath(folder / os.path.expanduser(name))))
    hashes = {file: hash_file(file) for file in files}
    root = os.path.commonpath([file.parent for file in files])
    copy = Path(hash_value({str(file.relative_to(root)): digest for file, digest in hashes.items()})[:16])
    draft.code.update({copy / file.relative_to(root): (str(file), digest) for file, digest in hashes.items()})
    names = {str(file.relative_to(folder) if file.is_relative_to(folder) else file): h for file, h in hashes.items()}
    return FrozenFunction(reference=f"{copy / files[0].relative_to(root)}:{function}", files=names)
