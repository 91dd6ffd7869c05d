"""The engine's part in `repeat`: which rounds take place, and the folders that span rounds."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from hpcdl.engine.run import Run
from hpcdl.spec.references import Lookup, in_round, split_round
from hpcdl.store.atomic import point_link, temporary_beside
from hpcdl.store.run_dir import RunDir, VersionDir, round_folder


def is_skipped(run: Run, name: str, from_steps: Lookup | None) -> bool:
    """Whether `until` has ended the repeat before this step's round.

    Without `from_steps`, the condition is not evaluated, and only the steps that were skipped already count.
    """
    source = run.workflow.steps[name]
    if source.round is None or (previous := source.round.previous) is None:
        return False
    own = [need for need in run.plan.needs[name] if split_round(need)[0] in source.round.repeat.spec.steps]
    if any(run.states[need].state == "skipped" for need in own):
        return True
    return bool(source.waits and from_steps and run.workflow.resolver.ends_with(previous, from_steps))


def last_made(run: Run, name: str) -> str:
    """The step's name, or if `until` has skipped it, the same step's name in the last round that took place."""
    step, number = split_round(name)
    while run.states[name].state == "skipped":
        name = in_round(step, number := number - 1)
    return name


def gather_rounds(folder: RunDir, name: str, scratch: Callable[[], Path] | None = None) -> Path:
    """The folder of `$(rounds.STEP.out)` up to the round of `name`, with a link to the `out` of each round.

    If it is not there, it is made in the run directory, or in `scratch` for a caller that must not write.
    """
    step, last = split_round(name)
    outs = {round_folder(number): folder.step(in_round(step, number)).out for number in range(1, last + 1)}
    place = folder.step(name).rounds
    if all((place / link).is_symlink() for link in outs):
        return place
    if scratch:
        return _with_links(scratch().resolve(), outs)
    made = _with_links(temporary_beside(place), outs)
    if place.exists():  # purged, or in a copy of the run made with `cp -rL`
        place.rename(temporary_beside(place))
    return made.rename(place)


def _with_links(folder: Path, targets: Mapping[str, Path]) -> Path:
    folder.mkdir(exist_ok=True)
    for link, target in targets.items():
        (folder / link).symlink_to(os.path.relpath(target, folder))
    return folder


def link_last_rounds(run: Run) -> None:
    """Points `steps/STEP/out` at the last round's output, for each step that has been through all its rounds."""
    for repeat in run.plan.repeats.values():
        for step in repeat.steps:
            if not run.is_done(last := in_round(step, repeat.rounds)):
                continue
            link, target = run.dir.step(step).out, run.dir.step(last_made(run, last)).out
            if not link.is_symlink() or link.readlink() != Path(os.path.relpath(target, link.parent)):
                link.parent.mkdir(exist_ok=True)
                point_link(link, target)


def previous_version(run: Run, name: str) -> VersionDir | None:
    """The version that the same step made in the round before."""
    step, number = split_round(name)
    state = run.states.get(previous := in_round(step, number - 1))
    return run.dir.step(previous).version(state.commit.version) if state and state.commit else None
