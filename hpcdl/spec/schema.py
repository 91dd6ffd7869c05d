"""The JSON Schema of workflow files."""

from typing import Any

from pydantic import create_model

from hpcdl.spec.repeat import RepeatSpec, RepeatStep
from hpcdl.spec.steps import KIND_MODELS
from hpcdl.spec.track import TrackSpec
from hpcdl.spec.workflow import WorkflowSpec

_REFERENCE = {"$ref": "#/$defs/Reference"}


def workflow_schema() -> dict[str, Any]:
    any_step: Any = None
    for kind in KIND_MODELS.values():
        any_step = kind if any_step is None else any_step | kind
    spec = create_model("RepeatSpec", __base__=RepeatSpec, steps=(dict[str, any_step], ...))
    any_step |= create_model("RepeatStep", __base__=RepeatStep, repeat=(spec, ...))
    steps = (dict[str, any_step], ...)
    model = create_model("Workflow", __base__=WorkflowSpec, track=(TrackSpec | None, None), steps=steps)
    schema: dict[str, Any] = model.model_json_schema()
    definitions = {name: _with_references(definition) for name, definition in schema["$defs"].items()}
    definitions["Reference"] = {"type": "string", "pattern": r"\$\([\w-]+(\.[\w-]+)+\)"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "$defs": definitions}


def _with_references(schema: dict[str, Any]) -> dict[str, Any]:
    """Any value inside a step may be a reference instead."""

    def widen(inner: Any) -> Any:
        if not isinstance(inner, dict):
            return inner
        notes = {key: inner[key] for key in ("description", "default") if key in inner}
        return {**notes, "anyOf": [_with_references(inner), _REFERENCE]}

    widened = dict(schema)
    if "properties" in schema:
        widened["properties"] = {name: widen(inner) for name, inner in schema["properties"].items()}
    for key in schema.keys() & {"items", "additionalProperties"}:
        widened[key] = widen(schema[key])
    for key in schema.keys() & {"anyOf", "oneOf"}:
        widened["anyOf"] = [_with_references(inner) for inner in widened.pop(key)]
    return widened
