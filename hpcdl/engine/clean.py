"""Finds and removes the outputs that a run no longer uses."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdl.engine.advance import leased_run
from hpcdl.engine.run import Run
from hpcdl.store.atomic import point_link, temporary_beside
from hpcdl.store.run_dir import RunDir, VersionDir, lineage_of


@dataclass(frozen=True)
class Superseded:
    step: str
    path: Path
    size: int
    """The bytes that removing it frees. Files that a current output shares don't count."""


def list_superseded(folder: RunDir) -> list[Superseded]:
    run = Run(folder)
    run.load()
    return _measure(_unused(run))


def remove_superseded(folder: RunDir) -> list[Superseded]:
    with leased_run(folder) as run:
        found = _measure(_unused(run))
        # A half-removed output must never pass for a whole one, and the engine should not wait for the removal.
        item_links = [(entry.step, link) for entry in found for link in _links_to_current_items(run, entry)]
        renamed = [entry.path.rename(temporary_beside(entry.path)) for entry in found]
        for name, link in item_links:
            link.parent.mkdir(parents=True, exist_ok=True)
            point_link(link, folder.step(name).out / link.name)
        for entry in found:
            if not (link := folder.step(entry.step).out).exists():
                link.unlink(missing_ok=True)
    for path in renamed:
        shutil.rmtree(path)
    return found


def _links_to_current_items(run: Run, entry: Superseded) -> list[Path]:
    """The links in a superseded version that must stay, as an item's files may mention where it ran."""
    version, state = VersionDir(entry.path), run.states.get(entry.step)
    if not (state and state.commit and version.lineage == lineage_of(state.commit.version)):
        return []
    return [link for link in version.item_links() if (run.dir.step(entry.step).out / link.name).is_dir()]


def _unused(run: Run) -> list[tuple[str, Path]]:
    unused = []
    if run.dir.software.exists() and all(map(run.is_done, run.states)):
        unused.append(("", run.dir.software))
    for name in run.dir.stored_steps():
        step, state = run.dir.step(name), run.states.get(name)
        unused += [(name, path) for path in step.leftovers()]
        if state is None:
            unused += [(name, version.path) for version in step.versions()]
        elif run.is_done(name) and state.state == "done" and state.commit:
            current = step.version(state.commit.version)
            others = [version for version in step.versions() if version.id != current.id]
            unused += [(name, other.path) for other in others if other.outs() or other.lineage != current.lineage]
            unused += [(name, out) for out in current.outs() if out.name != state.commit.out]
            unused += [(name, current.damaged)] * current.damaged.exists()
        # An unfinished step keeps everything: its next job may take items, shards or checkpoints from any version.
    return unused


def _measure(unused: Sequence[tuple[str, Path]]) -> list[Superseded]:
    links_seen: dict[int, int] = {}
    measured = []
    for name, path in unused:
        size = 0
        for parent, _, files in os.walk(path):
            for stat in (os.lstat(os.path.join(parent, file)) for file in files):
                links_seen[stat.st_ino] = links_seen.get(stat.st_ino, 0) + 1
                size += stat.st_size if links_seen[stat.st_ino] == stat.st_nlink else 0
        measured.append(Superseded(name, path, size))
    return measured
