"""A workflow's params, and the values that `--set` gives them."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.document import MAX_BYTES, Document, parse_document
from hpcdl.spec.references import BadReference, descend, from_environment, substitute
from hpcdl.spec.scalars import as_text, parse_scalar


def parse_settings(settings: Sequence[str], document: Document) -> dict[str, Any]:
    """The values of params that `--set KEY=VALUE` arguments give."""
    overrides: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise HpcdlError(f"--set {setting}: write it as KEY=VALUE")
        holder, last = _locate(_defaults(document), key, document)
        overrides = merge_overrides(overrides, {key: _parse_value(text, holder[last], key)})
    return overrides


def merge_overrides(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """All overrides, in the order in which they were last given: the later of `a` and `a.b` wins."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = {key: value for key, value in merged.items() if key not in layer} | dict(layer)
    return merged


def plain_values(params: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a Python caller's params, which may be paths or NumPy values, into what a workflow file can hold."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise HpcdlError(f"params: {value!r} is not a number, text, list or mapping")

    return dict(json.loads(json.dumps(dict(params), default=convert)))


def resolve_params(document: Document, overrides: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """The value of each param. A default may use `$(env.X)` and other params; an override is taken as it is."""
    defaults = _defaults(document)
    values: dict[str, Any] = {}
    for key, value in overrides.items():
        _locate(defaults, key, document)
        if key in defaults:
            values[key] = copy.deepcopy(value)
        elif key.partition(".")[0] in values:
            holder, last = _locate(values, key, document)
            holder[last] = copy.deepcopy(value)
    underway: list[str] = []

    def lookup(name: str) -> Any:
        scope, param = name.split(".")[:2]
        if scope == "env":
            return from_environment(name, environ)
        if scope != "params":
            raise BadReference(f"$({name}): a param can only use $(env.X) and $(params.X)")
        if param in defaults:
            resolve(param)
        return descend({**defaults, **values}, name, 1)

    def resolve(param: str) -> None:
        if param in values:
            return
        if param in underway or len(underway) > 50:
            raise BadReference(f"params refer to each other without end: {' → '.join([*underway, param])}")
        underway.append(param)
        try:
            value = substitute(defaults[param], lookup, ("params", param))
        except BadReference as error:
            raise document.error(error.place, str(error)) from None
        if len(as_text(value)) > MAX_BYTES:
            raise document.error(("params", param), "larger than the limit of 10 MB, with references expanded")
        values[param] = copy.deepcopy(value)
        for key in overrides:
            if key not in defaults and key.startswith(f"{param}."):
                holder, last = _locate(values, key, document)
                holder[last] = overrides[key]
        underway.pop()

    for param in defaults:
        resolve(param)
    return values


def _defaults(document: Document) -> dict[str, Any]:
    params = document.data.get("params") if isinstance(document.data, dict) else None
    return params if isinstance(params, dict) else {}


def _locate(params: dict[str, Any], key: str, document: Document) -> tuple[dict[str, Any], str]:
    """The mapping that holds a param such as `optimizer.rate`, and its key there."""
    holder: Any = None
    value: Any = params
    for part in [key] if key in params else key.split("."):
        if not isinstance(value, dict) or part not in value:
            hint = suggest(part, value if isinstance(value, dict) else [])
            raise document.error(("params",), f"there is no param '{key}' to set{hint}")
        holder, value = value, value[part]
    return holder, part


def _parse_value(text: str, default: Any, key: str) -> Any:
    if isinstance(default, str):
        # Where text is expected, `007`, `1.10` and `[a]` stay as they were typed.
        value = parse_scalar(text)
        return value if value is not None and as_text(value) == text else text
    if text.startswith(("[", "{", '"', "'")):
        try:
            return parse_document(text, f"--set {key}").data
        except HpcdlError:
            if isinstance(default, dict | list):
                raise
    return parse_scalar(text)
