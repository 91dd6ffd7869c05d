"""`hpcdl run --dry-run`."""

from hpcdl.cli.common import short_path
from hpcdl.engine.planning import Draft
from hpcdl.engine.preview import preview
from hpcdl.engine.requests import Wish, job_script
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
    verdicts = preview(run)
    print(f"{run.plan.name} on site {run.site.name}, in {short_path(run.dir.path)} (a dry run)\n")
    width = max(map(len, run.plan.targets))
    jobs: dict[str, Wish] = {}
    heading = ""
    for name in run.plan.targets:
        verdict, before = verdicts[name], heading
        if (heading := _round_of(run.workflow.steps[name])) != before:
            print(heading if name == run.plan.targets[0] or not heading else f"\n{heading}")
        print(f"{name:<{width}}  {_WORDS[verdict.action]}{': ' * bool(verdict.reason)}{verdict.reason}")
        if verdict.action == "run":
            wish = verdict.wish or draft.wishes.get(name)
            print(
                f"{'':<{width}}  {_resources(wish) if wish else 'its job is known once the steps before it have run'}"
            )
            jobs |= {name: wish} if wish else {}
    if not any(verdicts[name].action == "run" for name in run.plan.targets):
        print("\nNothing to do.")
    elif limited := [wish for wish in jobs.values() if wish.fit.walltime]:
        which = "" if len(limited) == len(jobs) else f" of the {len(limited)} with a walltime"
        gpu_hours = sum(map(_gpu_hours, limited))
        cost = f"{_hours(sum(map(_node_hours, limited)))} node-hours" + f" and {_hours(gpu_hours)} GPU-hours" * bool(
            gpu_hours
        )
        print(f"\nAt most {cost} for one job of each step{which}.")
    first = {split_round(name)[0]: name for name in reversed(jobs)}  # one round's scripts stand for all
    for name, wish in ((name, wish) for name, wish in jobs.items() if first[split_round(name)[0]] == name):
        print(
            f"\n----- job script of {name} -----\n{job_script(run, wish, len(run.states[name].attempts) + 1)}", end=""
        )


def _round_of(source: StepSource) -> str:
    if not source.round:
        return ""
    repeat = source.round.repeat
    condition = ", unless until is true before it" if repeat.spec.until and source.round.previous else ""
    return f"{repeat.name}, round {source.round.number} of {repeat.spec.rounds}{condition}:"


def _resources(wish: Wish) -> str:
    parts = [count(wish.nodes, "node")]
    if wish.all_nodes > wish.nodes:
        parts.append(f"{wish.all_nodes - wish.nodes:,} spare")
    if wish.demand.ranks:
        parts.append(count(wish.demand.ranks, "rank"))
    if items := wish.kind.resolved.items:
        parts.append(count(len(items), "member" if isinstance(wish.kind.step, EnsembleStep) else "item"))
    if wish.demand.slots:
        parts.append(f"{wish.demand.slots:,} at a time")
    if isinstance(wish.kind.step, TrainStep):
        parts += planned_groups(wish.kind.step.train, wish.nodes, wish.ranks_per_node)
    if wish.fit.queue:
        parts.append(f"queue {wish.fit.queue}")
    if wish.fit.walltime:
        parts.append(f"{format_duration(wish.fit.walltime)}, {_hours(_node_hours(wish))} node-hours")
    if wish.gpus:
        parts.append(count(wish.gpus, "GPU") + f", {_hours(_gpu_hours(wish))} GPU-hours" * bool(wish.fit.walltime))
    if software := software_of(wish.kind.step, wish.site):
        parts.append(f"in the {software}")
    if wish.tier:
        parts.append(f"staged to {wish.tier}")
    return ", ".join(parts)


def _node_hours(wish: Wish) -> float:
    return wish.all_nodes * (wish.fit.walltime or 0) / 3600


def _gpu_hours(wish: Wish) -> float:
    return wish.gpus * (wish.fit.walltime or 0) / 3600


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
