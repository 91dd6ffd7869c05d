"""Launches and staging inside an allocation that the user holds, for `--here`, `hpcdl stage` and `hpcdl launch`."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.here import held_allocation, site_of_allocation
from hpcdl.cluster.tiers import filled_by_scheduler
from hpcdl.errors import HpcdlError
from hpcdl.job.launcher import Launcher
from hpcdl.job.staging import copy_to_nodes, remove_leftovers, tier_folder
from hpcdl.job.stop_signal import StopSignal
from hpcdl.spec.site import Site
from hpcdl.store.hashes import hash_value
from hpcdl.store.run_dir import RunDir


def shared_owner(allocation: Allocation, run: RunDir) -> str:
    """Names the staged copies that the steps of one run share under `--here`."""
    return f"here-{allocation.job}-{hash_value(str(run.path))[:8]}"


def stage_here(source: Path, destination: Path, site: str | None) -> str:
    """Copies `source` to `destination` on every node, or on this machine outside an allocation."""
    chosen = site_of_allocation(site)
    if not source.is_dir():
        raise HpcdlError(f"{source}: no such folder")
    allocation = Allocation("stage", ("n1",), None) if chosen.is_local else held_allocation(chosen)
    with launcher_here(chosen, allocation, Path.cwd() if os.access(".", os.W_OK) else Path.home()) as launcher:
        launcher.data = dict.fromkeys(allocation.nodes, str(destination.absolute()))
        return copy_to_nodes(launcher, source.absolute(), launcher.one_per_node(), [])


def remove_shared_copies(site: Site, run: RunDir, tiers: set[str], nodes: int) -> None:
    allocation = held_allocation(site)
    with launcher_here(site, dataclasses.replace(allocation, nodes=allocation.nodes[:nodes]), run.path) as launcher:
        for tier in tiers:
            with suppress(HpcdlError):
                if not filled_by_scheduler(site.storage[tier]):
                    launcher.leftovers.append(str(tier_folder(launcher, tier, shared_owner(allocation, run))))
        remove_leftovers(launcher)


@contextmanager
def launcher_here(site: Site, allocation: Allocation, shared_folder: Path) -> Iterator[Launcher]:
    with (
        tempfile.TemporaryDirectory(prefix=".hpcdl-", dir=shared_folder, ignore_cleanup_errors=True) as scratch,
        Launcher(site, allocation, Path(scratch), StopSignal()) as launcher,
    ):
        yield launcher
