"""Tells the output of an ensemble from that of one training."""

import json
from pathlib import Path
from typing import Any


def members_in(folder: Path) -> dict[str, dict[str, Any]] | None:
    """The item of each member by its name, if the folder is the output of an ensemble."""
    try:
        members = json.loads((folder / "results.json").read_bytes())["members"]
        return {str(member["name"]): dict(member["item"]) for member in members} or None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def first_model(folder: str) -> str:
    """The folder of a trained model: this folder itself, or an ensemble's first member."""
    return str(Path(folder, next(iter(members_in(Path(folder)) or [""]))))
