"""Finds site files and reads them, with what they extend."""

import os
import re
import socket
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.shipped import shipped_folder
from hpcdl.spec.document import Document, Place, read_document
from hpcdl.spec.references import BadReference, from_environment, substitute
from hpcdl.spec.site import Detect, Site, overlay
from hpcdl.spec.validation import Mistakes, validate

_SUFFIXES = (".yaml", ".yml")
_NOT_INHERITED = ("name", "description", "detect")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]*")


def load_site(name_or_path: str | None, placeholders: bool = False) -> Site:
    """Reads a site, or the default one. With `placeholders`, an unset `$(env.X)` becomes `<X>` and is no error."""
    path = _locate(name_or_path or default_site(), Path())
    documents = _read_with_parents(path)
    data: dict[str, Any] = {}
    for document in reversed(documents):
        inherited = {key: value for key, value in data.items() if key not in _NOT_INHERITED}
        data = overlay(inherited, {"name": path.stem, **document.data, "extends": None})
    try:
        site = validate(Site, _resolve(data, placeholders), documents[0])
    except BadReference as error:
        problem = str(error)
        if "is not set" in problem and "?" not in problem:
            problem += f"; export it, or set '{error.place[0]}' in a site file that extends this one"
        raise _file_that_gave(documents, error.place).error(error.place, problem) from None
    except Mistakes as mistakes:
        lines = [_file_that_gave(documents, place).describe(place, problem) for place, problem in mistakes.problems]
        raise HpcdlError("\n".join(lines)) from None
    if site.topology.file:
        beside = Path(_file_that_gave(documents, ("topology",)).name).parent
        file = (beside / os.path.expanduser(site.topology.file)).absolute()
        site = site.model_copy(update={"topology": site.topology.model_copy(update={"file": str(file)})})
    return site


def default_site() -> str:
    """The name or path of the site that is used when none is given."""
    return os.environ.get("HPCDL_SITE") or next(
        (path.stem for path in _all_files() if _detects_this_machine(path)), "local"
    )


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "hpcdl" / "sites"


def site_files() -> dict[str, Path]:
    """The file of each site, by its name. A user's file hides a shipped one."""
    return {path.stem: path for path in reversed(_all_files())}


def _all_files() -> list[Path]:
    folders = (user_folder(), shipped_folder("site_configs"))
    return [path for folder in folders for path in sorted(folder.glob("[!.]*")) if path.suffix in _SUFFIXES]


def _detects_this_machine(path: Path) -> bool:
    document = read_document(path)
    if not (isinstance(document.data, dict) and document.data.get("detect")):
        return False
    detect = validate(Detect, document.data["detect"], document, ("detect",))
    if detect.env and all(os.environ.get(name) == value for name, value in detect.env.items()):
        return True
    return bool(detect.hostname and re.search(detect.hostname, socket.gethostname()))


def _locate(name: str, base: Path, extended_by: Path | None = None) -> Path:
    if "/" in name or name.endswith(_SUFFIXES):
        path = base / os.path.expanduser(name)
        if not path.is_file():
            raise HpcdlError(f"{path}: no such site file")
        return path
    for path in _all_files():
        # A user's frontier.yaml may extend the shipped frontier.
        if path.stem == name and not (extended_by and path.samefile(extended_by)):
            return path
    raise HpcdlError(f"there is no site '{name}'{suggest(name, sorted(site_files()))}")


def _read_with_parents(path: Path) -> list[Document]:
    documents: list[Document] = []
    while True:
        document = read_document(path)
        if not isinstance(document.data, dict):
            raise document.error((), "a site file is a mapping that starts like `extends: slurm`")
        documents.append(document)
        parent = document.data.get("extends")
        if parent is None:
            return documents
        try:
            path = _locate(str(parent), path.parent, extended_by=path)
        except HpcdlError as error:
            raise document.error(("extends",), str(error)) from None
        if any(path.samefile(earlier.name) for earlier in documents):
            raise document.error(("extends",), f"site files extend each other in a circle, back to {path}")


def _resolve(value: Any, placeholders: bool, place: Place = ()) -> Any:
    if isinstance(value, dict):
        return {key: _resolve(inner, placeholders, (*place, key)) for key, inner in value.items()}
    becomes_code = bool({"setup", "directives", "command", "scheduler_options", "worker_init"} & set(place))
    return substitute(value, partial(_variable, placeholders=placeholders, becomes_code=becomes_code), place)


def _variable(name: str, placeholders: bool, becomes_code: bool) -> str:
    variable = name.removeprefix("env.")
    if variable == name:
        raise BadReference(f"$({name}): a site file can refer only to $(env.NAME)")
    if placeholders and variable not in os.environ:
        return f"<{variable}>"
    value = from_environment(name)
    if becomes_code and not _PLAIN_WORD.fullmatch(value):
        raise BadReference(f'$({name}) is {value!r}, but must be one plain word here; in setup, write "${variable}"')
    return value


def _file_that_gave(documents: Sequence[Document], place: Place) -> Document:
    """The file that gave the value: the first of those that hold the longest part of its place."""

    def depth(document: Document) -> int:
        value = document.data
        for count, part in enumerate(place):
            if part not in getattr(value, "lines", ()):
                return count
            value = value[part]
        return len(place)

    return max(documents, key=depth)
