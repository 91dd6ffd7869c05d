"""Finds the folders that ship with hpcdl."""

from pathlib import Path
from typing import Literal


def shipped_folder(name: Literal["workflows", "site_configs"]) -> Path:
    """The folder with this name, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
