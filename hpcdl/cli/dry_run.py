"""`hpcdl run --dry-run`."""

from hpcdl.cli.common import short_path
from hpcdl.engine.planning import Draft
from hpcdl.engine.preview import preview
from hpcdl.engine.requests import JobSpec, job_script
from hpcdl.job.step_context import software_of
from hpcdl.report.wording import count
from hpcdl.spec.base import format_duration
from hpcdl.spec.references import split_round
from hpcdl.spec.steps import EnsembleStep, TrainStep
from hpcdl.spec.workflow import StepSource
from hpcdl.steps.groups import planned_groups

_WORDS = {"done": "up to date", "running": "is running", "run": "would run", "fail": "would fail", "skip": "skipped"}


def show_dry_run(draft: Draft) -> None:
    run = draft.run
    previews = preview(run)
    print(f"{run.plan.name} on site {run.site.name}, in {short_path(run.dir.path)} (a dry run)\n")
    width = max(map(len, run.plan.targets))
    jobs: dict[str, JobSpec] = {}
    heading = ""
    for name in run.plan.targets:
        step_preview, before = previews[name], heading
        if (heading := _round_of(run.workflow.steps[name])) != before:
            print(heading if name == run.plan.targets[0] or not heading else f"\n{heading}")
        print(f"{name:<{width}}  {': '.join(filter(None, [_WORDS[step_preview.action], step_preview.reason]))}")
        if step_preview.action == "run":
            job_spec = step_preview.job_spec or draft.job_specs.get(name)
            job = _resources(job_spec) if job_spec else "its job is known once the steps before it have run"
            print(f"{'':<{width}}  {job}")
            jobs |= {name: job_spec} if job_spec else {}
    if not any(previews[name].action == "run" for name in run.plan.targets):
        print("\nNothing to do.")
    elif limited := [job_spec for job_spec in jobs.values() if job_spec.fit.walltime]:
        which = "" if len(limited) == len(jobs) else f" of the {len(limited)} with a walltime"
        if unknown := [name for name in run.plan.targets if previews[name].action == "run" and name not in jobs]:
            left_out = unknown[0] if len(unknown) == 1 else f"the {len(unknown)} whose jobs are not known yet"
            which += f", not counting {left_out}"
        gpu_hours = sum(map(_gpu_hours, limited))
        cost = f"{_hours(sum(map(_node_hours, limited)))} node-hours"
        cost += f" and {_hours(gpu_hours)} GPU-hours" if gpu_hours else ""
        print(f"\nAt most {cost} for one job of each step{which}.")
    first = {split_round(name)[0]: name for name in reversed(jobs)}  # one round's scripts stand for all
    for name, job_spec in ((name, job_spec) for name, job_spec in jobs.items() if first[split_round(name)[0]] == name):
        print(
            f"\n----- job script of {name} -----\n{job_script(run, job_spec, len(run.states[name].attempts) + 1)}",
            end="",
        )


def _round_of(source: StepSource) -> str:
    if not source.round:
        return ""
    repeat = source.round.repeat
    condition = ", unless until is true before it" if repeat.spec.until and source.round.previous else ""
    return f"{repeat.name}, round {source.round.number} of {repeat.spec.rounds}{condition}:"


def _resources(job_spec: JobSpec) -> str:
    parts = [count(job_spec.nodes, "node")]
    if job_spec.all_nodes > job_spec.nodes:
        parts.append(f"{job_spec.all_nodes - job_spec.nodes:,} spare")
    if job_spec.demand.ranks:
        parts.append(count(job_spec.demand.ranks, "rank"))
    if items := job_spec.kind.resolved.items:
        parts.append(count(len(items), "member" if isinstance(job_spec.kind.step, EnsembleStep) else "item"))
    if job_spec.demand.slots:
        parts.append(f"{job_spec.demand.slots:,} at a time")
    if isinstance(job_spec.kind.step, TrainStep):
        parts += planned_groups(job_spec.kind.step.train, job_spec.nodes, job_spec.ranks_per_node)
    if job_spec.fit.queue:
        parts.append(f"queue {job_spec.fit.queue}")
    if job_spec.fit.walltime:
        parts.append(f"{format_duration(job_spec.fit.walltime)}, {_hours(_node_hours(job_spec))} node-hours")
    if job_spec.gpus:
        parts.append(
            count(job_spec.gpus, "GPU") + f", {_hours(_gpu_hours(job_spec))} GPU-hours" * bool(job_spec.fit.walltime)
        )
    if software := software_of(job_spec.kind.step, job_spec.site):
        parts.append(f"in the {software}")
    if job_spec.tier:
        parts.append(f"staged to {job_spec.tier}")
    return ", ".join(parts)


def _node_hours(job_spec: JobSpec) -> float:
    return job_spec.all_nodes * (job_spec.fit.walltime or 0) / 3600


def _gpu_hours(job_spec: JobSpec) -> float:
    return job_spec.gpus * (job_spec.fit.walltime or 0) / 3600


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
