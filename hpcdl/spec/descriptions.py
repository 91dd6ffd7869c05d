"""Reads the description of each key of a workflow or site file: the docstring below it in its model.

`hpcdl schema` and the manual's tables of keys both show these. A description is Markdown, and its links start from
docs/reference. Where the real default says too little, it ends with a sentence that starts with `Default:`.
"""

import ast
import inspect
import itertools
import re
import sys
from functools import cache
from typing import Any

from pydantic import BaseModel


def description_of(model: type[BaseModel], name: str) -> str:
    """The description of a field, which may be inherited. Empty if it has none."""
    bases = itertools.takewhile(lambda base: base is not BaseModel, model.__mro__)
    found = (_docstrings(base.__module__).get((base.__name__, name)) for base in bases)
    return next(filter(None, found), "")


def add_descriptions(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Puts the descriptions into a model's JSON Schema, without their links, which an editor could not follow."""
    for name, field in model.model_fields.items():
        if text := description_of(model, name):
            schema["properties"][field.alias or name]["description"] = re.sub(r"\[([^][]+)\]\(\S+?\)", r"\1", text)


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Pydantic's `use_attribute_docstrings` would parse the source at every command's start."""
    classes = [
        node for node in ast.parse(inspect.getsource(sys.modules[module])).body if isinstance(node, ast.ClassDef)
    ]
    found = {}
    for definition in classes:
        for statements in itertools.pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[definition.name, name] = " ".join(text.split())
    return found
