"""Loads the functions that users name as `file.py:function`, and finds the local modules that they import."""

import ast
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcdl.errors import HpcdlError, suggest

_folders: set[Path] = set()
"""The folders that files have been loaded from."""


def load_function(reference: str) -> Callable[..., Any]:
    """The function that `file.py:name` or `package.module:name` names. A file can import the modules beside it."""
    file, _, name = reference.rpartition(":")
    module = _load_module(Path(file).absolute()) if file.endswith(".py") else _import_installed(file)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise HpcdlError(f"{file} has no function '{name}'{suggest(name, functions)}")
    return function


def _import_installed(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise HpcdlError(
            f"{name} cannot be imported by {sys.executable}: {error}. Install it there, or name a file as file.py:name"
        ) from None


@cache
def _load_module(file: Path) -> ModuleType:
    name = file.stem
    while loaded := sys.modules.get(name):
        if getattr(loaded, "__file__", None) == str(file):
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    if not (file.is_file() and spec and spec.loader):
        raise HpcdlError(f"{file}: no such Python file")
    sys.path.insert(0, str(file.parent))
    _folders.add(file.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def forget_modules() -> None:
    """Unloads the user's files, and the modules beside them, so that they run again when next asked for."""
    for folder in _folders:
        # By name too, as an environment full of libraries may lie in the folder.
        names = {entry.partition(".")[0].rstrip("_") for entry in os.listdir(folder)} - {__package__}
        for name in [name for name in sys.modules if name.partition(".")[0].rstrip("_") in names]:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file.suffix == ".py" and file.is_relative_to(folder):
                del sys.modules[name]
                # Or else `from package import module` would find it again, in a package without __init__.py.
                package, _, attribute = name.rpartition(".")
                getattr(sys.modules.get(package), "__dict__", {}).pop(attribute, None)
    _folders.clear()
    _load_module.cache_clear()


def follow_python_path() -> None:
    """Adds PYTHONPATH to a spawned worker's search path, which is its parent's and lacks what `setup` added."""
    sys.path[:0] = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def with_local_imports(file: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """The file and the modules beside it, or in `roots`, that it imports, however indirectly."""
    found = {file: None}
    unread = [file] if file.suffix == ".py" else []
    while unread:
        for module in _imports_of(unread.pop(), [file.parent, *roots]):
            if module not in found:
                found[module] = None
                unread.append(module)
    return list(found)


def packages_used(file: Path, name: str) -> set[str]:
    """The installed packages that a function or class refers to, also by way of other local code. Nothing is run."""
    definitions: dict[str, list[ast.AST]] = {}
    packages: dict[str, set[str]] = {}
    for module in with_local_imports(file):
        tree = _parse(module)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                definitions.setdefault(node.name, []).append(node)
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                bound = alias.asname or alias.name.partition(".")[0]
                packages.setdefault(bound, set()).add(package)
                definitions.setdefault(bound, []).append(ast.Name(alias.name))
        for node in tree.body:
            for target in node.targets if isinstance(node, ast.Assign) else ():
                definitions.setdefault(ast.unparse(target), []).append(node)
    reached, unread = {name, "*"}, [name]
    while unread:
        nodes = [node for definition in definitions.get(unread.pop(), ()) for node in ast.walk(definition)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        unread += names - reached
        reached |= names
    return {package for name in reached for package in packages.get(name, ())}


def _parse(file: Path) -> ast.Module:
    """Empty for a file that is no Python: whatever runs it will say why."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return ast.Module([], [])


def _imports_of(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(_parse(file)):
        folders, names = roots, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folders = file.parents[node.level - 1 : node.level] if node.level else roots
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
        for folder in folders:
            for name in names:
                yield from _module_files(folder, name)


def _module_files(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        for candidate in (folder / part / "__init__.py", folder / f"{part}.py"):
            if candidate.is_file():
                yield candidate
        folder /= part
