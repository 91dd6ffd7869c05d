"""Cray DataWarp: a shared burst buffer that Slurm fills before the job starts."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from hpcdl.cluster.providers.base import JobRequest, Refused, Staging
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Site, Tier

_GIB = 2**30
_HEADROOM = 1.1
_STAGED_VARIABLE = "HPCDL_DATAWARP_COPY"


def directives(site: Site, request: JobRequest) -> list[str]:
    """The `#DW` and `#BB` lines of a job that stages to DataWarp, and none for any other job."""
    staging = request.staging
    if not staging or (tier := site.storage[staging.tier]).kind != "datawarp":
        return []
    capacity = _capacity(site, staging)
    pool = f" pool={tier.pool}" if tier.pool else ""
    lines = []
    if not tier.persistent:
        lines.append(f"#DW jobdw capacity={capacity} access_mode=striped type=scratch{pool}")
    else:
        if tier.capacity:
            whole = f"{math.ceil(tier.capacity / _GIB)}GiB"
            lines.append(
                f"#BB create_persistent name={tier.persistent} capacity={whole} access=striped type=scratch{pool}"
            )
        lines.append(f"#DW persistentdw name={tier.persistent}")
    source = _literal_path(os.path.realpath(staging.source))
    lines.append(f"#DW stage_in source={source} destination={_copy(tier, staging)} type=directory")
    if tier.stage_out:
        destination = _literal_path(f"{tier.stage_out}/{request.name}")
        lines.append(f"#DW stage_out source={_outbox(tier, request)} destination={destination} type=directory")
    return lines


def commands(site: Site, request: JobRequest) -> list[str]:
    """Shell lines that tell the job where the directives put its data and outputs."""
    staging = request.staging
    if not staging or (tier := site.storage[staging.tier]).kind != "datawarp":
        return []
    lines = [f'export {_STAGED_VARIABLE}="{_copy(tier, staging)}"'] if tier.persistent else []
    if tier.stage_out:
        lines.append(f'export HPCDL_STAGE_OUT="{_outbox(tier, request)}"')
        lines.append(f'[ -z "${_mount_variable(tier)}" ] || mkdir -p "$HPCDL_STAGE_OUT"')
    return lines


def staged_path(site: Site, tier: Tier, environ: Mapping[str, str]) -> Path:
    variable = _mount_variable(tier)
    if not environ.get(variable) or (tier.persistent and _STAGED_VARIABLE not in environ):
        raise HpcdlError(
            f"site {site.name}: this job has no DataWarp space (${variable} is not set); use stage: none without one"
        )
    return Path(environ[_STAGED_VARIABLE]) if tier.persistent else Path(environ[variable], "data")


def _mount_variable(tier: Tier) -> str:
    return f"DW_PERSISTENT_STRIPED_{tier.persistent}" if tier.persistent else "DW_JOB_STRIPED"


def _copy(tier: Tier, staging: Staging) -> str:
    # A lasting reservation holds one folder per dataset, however many jobs read it.
    digest = hashlib.sha256(os.fsencode(os.path.realpath(staging.source))).hexdigest()[:12]
    return f"${_mount_variable(tier)}/{f'data-{digest}' if tier.persistent else 'data'}"


def _outbox(tier: Tier, request: JobRequest) -> str:
    return f"${_mount_variable(tier)}/{f'out-{request.name}' if tier.persistent else 'out'}"


def _capacity(site: Site, staging: Staging) -> str:
    if staging.size is None:
        return "<size not yet known>"
    limit = site.storage[staging.tier].capacity or math.inf
    if staging.size > limit:
        raise Refused(
            f"site {site.name}: storage '{staging.tier}' holds at most {limit / _GIB:,.0f} GiB, "
            f"and the data takes {staging.size / _GIB:,.0f} GiB; use stage: none"
        )
    return f"{max(1, math.ceil(min(staging.size * _HEADROOM, limit) / _GIB))}GiB"


def _literal_path(path: str) -> str:
    """A path as a directive takes it. DataWarp has no quoting, and Slurm replaces `%j` and the like."""
    if not re.fullmatch(r"[\w@%+:,./<>-]+", path):
        raise Refused(
            f"DataWarp cannot stage {path!r}: its directives take no spaces, quotes or shell characters. "
            "Use a plainer folder, or stage: none"
        )
    return path.replace("%", "%%")
