"""The `train` part of a step that has `script` in place of `model`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from hpcdl.spec.base import Model
from hpcdl.spec.scalars import as_text
from hpcdl.spec.train import TrainSpec


def _words(value: Any) -> Any:
    if isinstance(value, list):
        return [as_text(word) if isinstance(word, int | float) else word for word in value]
    return value.strip() if isinstance(value, str) else value


def has_script(step: dict[str, Any]) -> bool:
    """Whether a step, as it is written, trains with a script."""
    return isinstance(step.get("train"), dict) and "script" in step["train"]


class ScriptSpec(Model):
    script: Annotated[str | list[str], BeforeValidator(_words, json_schema_input_type=str | list[str | float])]
    """A single-process Keras script and its arguments: what you would type after `python`, as one line or as a list."""
    data: str | None = None
    """Any folder. Every node gets a copy, which the script can be given as `$(self.data)`."""

    @model_validator(mode="before")
    @classmethod
    def _no_keys_of_a_model(cls, data: Any) -> Any:
        if isinstance(data, dict) and (
            keys := [key for key in data if key != "data" and key in TrainSpec.model_fields]
        ):
            raise ValueError(
                f"a script brings its own model and settings, so it cannot have {', '.join(keys)} beside it"
            )
        return data

    @model_validator(mode="after")
    def _check(self) -> "ScriptSpec":
        first = next(iter(self.script.split() if isinstance(self.script, str) else self.script), "")
        if not first or first.startswith("-") or first.rpartition("/")[2].rstrip("0123456789.") == "python":
            raise ValueError("script starts with a Python file, as in `script: train.py --epochs 5`")
        if isinstance(self.script, str) and "\n" in self.script.replace("\\\n", ""):
            raise ValueError("script is one command; to spread it over lines, write `script: >`")
        return self
