"""Chooses the storage tier that a step's data is staged to, and the folder on it."""

from collections.abc import Mapping
from pathlib import Path
from string import Template

from hpcdl.cluster import datawarp
from hpcdl.cluster.providers.base import Refused
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.site import Site, Tier


def choose_tier(site: Site, stage: str) -> str | None:
    """The name of the storage tier that a step's `stage` means."""
    if stage == "none":
        return None
    if stage == "auto":
        return next(iter(site.storage), None)
    if stage not in site.storage:
        raise Refused(f"site {site.name} has no storage '{stage}'{suggest(stage, ['auto', 'none', *site.storage])}")
    return stage


def filled_by_scheduler(tier: Tier) -> bool:
    return tier.kind == "datawarp"


def staged_path(site: Site, tier: str | Tier, job_name: str, environ: Mapping[str, str]) -> Path:
    """Where a job's copy of the data goes, as seen from inside the job."""
    storage = site.storage[tier] if isinstance(tier, str) else tier
    if storage.kind == "datawarp":
        return datawarp.staged_path(site, storage, environ)
    if storage.path is None:
        raise HpcdlError(f"site {site.name}: this storage has no path; each virtual node has a folder of its own")
    try:
        return Path(Template(storage.path).substitute(environ), f"hpcdl-{job_name}")
    except KeyError as error:
        problem = f"the variable {error.args[0]} is not set in the job"
    except ValueError:
        problem = "write a variable as $NAME or ${NAME}, and a dollar sign as $$"
    raise HpcdlError(f"site {site.name}: in the storage path {storage.path}, {problem}")
