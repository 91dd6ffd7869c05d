"""Looks for a function in a user's Python file without running it, since the file may import a framework."""

import ast
import os
from pathlib import Path

from hpcdl.errors import suggest


def keyword_parameters(reference: str, folder: Path) -> list[str] | None:
    """The keywords that `file.py:function` takes. None if its source leaves any doubt about them."""
    file, _, name = reference.rpartition(":")
    tree = ast.parse((folder / os.path.expanduser(file)).read_bytes())
    named = [node for node in ast.walk(tree) if name in (getattr(node, key, None) for key in ("name", "asname"))]
    rebound = any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(tree))
    if rebound or len(named) != 1 or not isinstance(function := named[0], ast.FunctionDef) or function not in tree.body:
        return None
    if function.decorator_list or function.args.kwarg:
        return None
    return [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]


def check_function_exists(reference: str, folder: Path) -> None:
    """Raises ValueError unless the file of `file.py:function` parses, and may define that name."""
    file, _, name = reference.rpartition(":")
    path = folder / os.path.expanduser(file)
    if not path.is_file():
        raise ValueError(f"there is no file {file}{suggest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    try:
        tree = ast.parse(path.read_bytes(), file)
    except (SyntaxError, ValueError, OSError) as error:
        raise ValueError(f"{file}:{getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    nodes = list(ast.walk(tree))
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    bound += [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if name not in defined + bound and "*" not in bound:
        raise ValueError(f"{file} has no function '{name}'{suggest(name, defined)}")
