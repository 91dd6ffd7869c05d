"""The `software` of a step or a site: the environment that commands run in."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from hpcdl.errors import HpcdlError
from hpcdl.spec.base import Model

ContainerRuntime = Literal["apptainer", "singularity", "shifter", "podman-hpc"]


def _check_name(name: str) -> str:
    if not name or name.startswith("-") or not name.isprintable():
        raise ValueError(f"{name!r} is neither a path nor a name")
    return name


_Name = Annotated[str, AfterValidator(_check_name)]


class Software(Model):
    """With no key: the environment that hpcdl itself runs in."""

    venv: _Name | None = None
    """The path of a Python virtual environment."""
    conda: _Name | None = None
    """The name or path of a conda environment. Its activation scripts are run. For a name, the job needs `conda`,
    `mamba` or `micromamba`."""
    container: _Name | None = None
    """A container image: a file or folder for Apptainer and Singularity, or the image's name for Shifter and
    podman-hpc."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(given := self.dump()) > 1:
            raise ValueError(f"choose one of {' and '.join(given)}")
        return self

    def __str__(self) -> str:
        return " ".join(f"{key} {value}" for key, value in self.dump().items())

    def locate(self, folder: Path, runtime: ContainerRuntime) -> Path | None:
        """Its place on disk, from the workflow's folder. None for a name that conda or the runtime must look up."""
        name = self.venv or self.conda or self.container
        if name is None or (self.container and (runtime in ("shifter", "podman-hpc") or "://" in name)):
            return None
        path = Path(os.path.abspath(folder / os.path.expanduser(name)))
        if self.container and not path.exists():
            raise HpcdlError(f"there is no image {path}")
        if self.venv and not (path / "bin" / "python3").is_symlink() and not (path / "bin" / "python3").exists():
            raise HpcdlError(f"{path} is not a virtual environment: it has no bin/python3")
        if self.conda and not (path / "conda-meta").is_dir():
            if "/" not in name:
                return None
            raise HpcdlError(f"{path} is not a conda environment: it has no conda-meta")
        return path
