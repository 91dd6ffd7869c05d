"""Chooses between the MPI that is installed with hpcdl and the site's own."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hpcdl.spec.site import Site

_GPU_SUPPORT = "MPICH_GPU_SUPPORT_ENABLED"
_LIBRARIES = ("libmpi.so.12", "libmpi.so.40", "libmpi.so")


@cache
def bundled_mpiexec() -> Path | None:
    """The launcher of the mpich wheel, if that is installed."""
    from importlib import metadata

    try:
        wheel = metadata.distribution("mpich")
    except metadata.PackageNotFoundError:
        return None
    paths = (Path(os.path.normpath(str(file.locate()))) for file in wheel.files or () if file.name == "mpiexec")
    return next(paths, None)


def has_mpi4py() -> bool:
    """Whether hpcdl's own environment has mpi4py, which a light install need not."""
    return find_spec("mpi4py") is not None


def mpi_environment(site: Site, environ: Mapping[str, str]) -> dict[str, str]:
    """The MPI variables to add for ranks. What the user has set stays."""
    wanted = {_GPU_SUPPORT: "1"} if site.gpu_aware_mpi else {}
    if site.mpi == "system":
        wanted["MPI4PY_LIBMPI"] = os.pathsep.join(_system_libraries(environ))
    return {name: value for name, value in wanted.items() if name not in environ}


def own_ranks_environment(site: Site) -> dict[str, str]:
    """The variables that override the job's, for ranks that run hpcdl's own code.

    A centre's modules turn GPU support on, and Cray's MPI then aborts in an mpi4py that was linked without it.
    """
    return {_GPU_SUPPORT: "0"} if _GPU_SUPPORT in os.environ and not site.gpu_aware_mpi else {}


def _system_libraries(environ: Mapping[str, str]) -> list[str]:
    """The site's MPI libraries, for mpi4py's wheel, which otherwise looks in the environment's `lib` first.

    An mpi4py built from source is linked to its library and ignores the list.
    """
    own = Path(sys.prefix, "lib")
    folders = [Path(folder) for folder in environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    if "CRAY_MPICH_DIR" in environ:
        # Cray's own libraries are named after the compiler. This folder has them under MPICH's name.
        folders.append(Path(environ["CRAY_MPICH_DIR"], "lib-abi-mpich"))
    found = [folder / name for folder in folders if folder != own for name in _LIBRARIES]
    return [*(str(path) for path in found if os.path.exists(path)), *_LIBRARIES]
