"""Turns globs into inputs: a file or its parts, with its companions and values."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.data.sources import matches
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec, FileSet
from hpcdl.spec.field import FieldSpec


@dataclass(frozen=True)
class Input:
    """One logical file: its parts, its companions, and the values that the workflow gives it."""

    name: str
    parts: list[Path]
    values: dict[str, Any]
    split: str | None
    companions: dict[str, list[Path]] = field(default_factory=dict)
    """The companion files of each field. The list is empty for an unlabelled input."""
    shared: set[str] = field(default_factory=set)
    """The fields whose companion serves all inputs."""

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys([*self.parts, *(path for paths in self.companions.values() for path in paths)]))

    def file_of(self, field: str) -> str:
        """The name of the file that holds a field's source, for a message."""
        return self.companions[field][0].name if self.companions.get(field) else self.name


def lasting_name(path: Path | str, aliases: Mapping[str, str]) -> str:
    """A name for the path that is the same in each conversion: its folder is replaced by any alias."""
    text = str(path)
    folder = next((folder for folder in aliases if text.startswith(f"{folder}/")), None)
    return aliases[folder] + text.removeprefix(folder) if folder else text


def find_inputs(spec: ConvertSpec, base: Path, item_values: Callable[[Path], Mapping[str, Any] | None]) -> list[Input]:
    inputs: dict[object, Input] = {}
    seen: dict[str, FileSet] = {}
    for entry in spec.files:
        for name in matches(entry.glob, base):
            path = base / name
            if (earlier := seen.setdefault(os.path.normpath(path), entry)) is not entry:
                raise HpcdlError(f"{name} would be converted twice: it matches '{earlier.glob}' and '{entry.glob}'")
            item = {f"item.{key}": value for key, value in (item_values(path) or {}).items()}
            new = Input(name, [], {**item, **entry.values}, entry.split)
            known = inputs.setdefault(_key(spec.key, name), new)
            if known.split != new.split:
                raise HpcdlError(f"{known.name} and {name} have one key, so they are one file, but not the same split")
            # Parts may be written by different items; only what they agree on describes the whole.
            for key in [key for key, value in known.values.items() if new.values.get(key) != value]:
                del known.values[key]
            known.parts.append(path)
    for name, companion in spec.fields.items():
        if companion.files:
            _pair(inputs, name, companion, spec.key, base)
    return list(inputs.values())


def _key(pattern: str | None, name: str) -> object:
    if not pattern:
        return name
    if not (match := re.search(pattern, name)):
        raise HpcdlError(f"{name} does not match the key '{pattern}'")
    return match.groups() or match[0]


def _pair(inputs: dict[object, Input], name: str, spec: FieldSpec, key: str | None, base: Path) -> None:
    """Gives each input its companion files for one field."""
    files = matches(spec.files or "", base)
    is_paired = key and re.search(key, files[0]) and _key(key, files[0]) in inputs
    # A glob that matches only one file more likely lacks the others.
    if spec.per and not is_paired and files == [os.path.expanduser(spec.files or "")]:
        for each in inputs.values():
            each.companions[name] = [base / files[0]]
            each.shared.add(name)
        return
    if not key and len(files) != len(inputs):
        left_over = files[len(inputs)] if len(files) > len(inputs) else list(inputs.values())[len(files)].name
        raise HpcdlError(
            f"field '{name}': {len(files)} files match '{spec.files}', for {len(inputs)} inputs, so {left_over} is "
            "left over; give 'key' to pair them by name"
            + ", or name the file in full and say 'per: file' if it serves all"
            * (len(files) == 1)
        )
    for each in inputs.values():
        each.companions[name] = []
    for file, owner in zip(files, [_key(key, file) for file in files] if key else inputs, strict=True):
        if owner not in inputs:
            raise HpcdlError(f"field '{name}': {file} is left over: no input has its key")
        inputs[owner].companions[name].append(base / file)
    for each in inputs.values():
        if not each.companions[name] and spec.missing == "error":
            raise HpcdlError(
                f"field '{name}': {each.name} is left over: no file of '{spec.files}' has its key; "
                "'missing' can give the value for unlabelled files"
            )
