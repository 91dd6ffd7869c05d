"""The keys of a step."""

import math
import re
import signal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hpcdl.errors import suggest
from hpcdl.spec.base import Count, Duration, Model, Natural, Texts, Word, as_list
from hpcdl.spec.convert import ConvertSpec
from hpcdl.spec.document import Place
from hpcdl.spec.ensemble import Template
from hpcdl.spec.foreach import Foreach, Item, expand
from hpcdl.spec.predict import PredictSpec
from hpcdl.spec.script import ScriptSpec
from hpcdl.spec.search import CommandSearchSpec, SearchSpec
from hpcdl.spec.site import Size
from hpcdl.spec.software import Software
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import refusal

TEMPLATE_KEYS = ("run", "setup", "env", "inputs")
"""Their references are filled in inside the job, where `item` and `self` are known."""

_WARNING_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU")


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"'{name}' is not a name for an environment variable")
    return name


def _step_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise ValueError("a step's name has up to 100 letters, digits, _ and -")
    return name


def _signal_name(name: str) -> str:
    short = name.upper().removeprefix("SIG")
    if short not in _WARNING_SIGNALS:
        raise ValueError(f"'{name}' is not a signal that can warn a command{suggest(short, _WARNING_SIGNALS)}")
    return short


def _share(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)? ?%", text) or float(text[:-1]) > 100:
        raise ValueError(f"expected a number of items or a share such as 2%, not '{text}'")
    return text


def _lines(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) and all(isinstance(line, str) for line in value) else value


StepName = Annotated[str, AfterValidator(_step_name)]


class Resources(Model):
    nodes: Count = 1
    gpus: Natural | None = None
    """Of each node, like `cores` and `memory`."""
    cores: Count | None = None
    memory: Size | None = None
    ranks_per_node: Count | None = None
    walltime: Duration | None = None
    queue: str | None = None
    pool: str | None = None
    spare_nodes: Natural = 0
    min_nodes: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> "Resources":
        if (self.min_nodes or 0) > self.nodes:
            raise ValueError(f"min_nodes is {self.min_nodes}, which is more than nodes ({self.nodes})")
        return self


class Step(Model):
    stage: str = "auto"
    after: Texts = Field(default_factory=list)
    env: dict[Annotated[str, AfterValidator(_variable_name)], Word] = Field(default_factory=dict)
    secrets: Annotated[
        list[Annotated[str, AfterValidator(_variable_name)]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    software: Software | None = None
    setup: Annotated[str, BeforeValidator(_lines, json_schema_input_type=str | list[str])] = ""
    retries: Natural = 0
    hang_timeout: Duration | None = None
    launcher: str | None = None
    resources: Resources = Field(default_factory=Resources)


class ItemStep(Step):
    """A step that can have items."""

    foreach: Foreach | None = None
    allow_failures: Natural | Annotated[str, AfterValidator(_share)] = 0

    def items(self, folder: Path) -> list[Item] | None:
        return None if self.foreach is None else expand(self.foreach, folder, typed=isinstance(self, EnsembleStep))

    def failures_allowed(self, items: int) -> int:
        if isinstance(self.allow_failures, int):
            return self.allow_failures
        return math.floor(items * float(self.allow_failures[:-1]) / 100 + 1e-9)


class CommandStep(Step):
    """A step that runs a command of the user's."""

    inputs: Texts = Field(default_factory=list)
    data: str | None = None
    cores: Count | None = None
    gpus: Natural | None = None
    gpu_binding: Literal["own", "local_rank"] | None = None
    timeout: Duration | None = None

    def _check_ranks(self, ranks: object) -> None:
        if self.gpu_binding == "local_rank" and not ranks:
            raise ValueError("gpu_binding: local_rank is for a command with ranks")
        if self.launcher and not ranks:
            raise ValueError("launcher starts ranks, so it needs ranks")


class RunStep(CommandStep, ItemStep):
    run: Word | list[Word]
    ranks: Count | Literal["all"] | None = None
    resumable: bool = False
    signal: Annotated[str, AfterValidator(_signal_name)] | None = None
    show: bool = False

    @model_validator(mode="after")
    def _check(self) -> "RunStep":
        if not "".join(self.run).strip():
            raise ValueError("run is empty")
        if self.allow_failures and self.foreach is None:
            raise ValueError("allow_failures counts items, so it needs foreach")
        if self.show and self.foreach is not None:
            raise ValueError("show is for a single command; `hpcdl logs --item` shows what an item printed")
        if self.hang_timeout and self.foreach is not None:
            raise ValueError("hang_timeout is for a single command; `timeout` limits an item")
        if self.signal and not self.resumable:
            raise ValueError("signal needs resumable: true, or what the command saves would not be kept")
        self._check_ranks(self.ranks)
        return self

    @property
    def signal_number(self) -> int | None:
        return int(signal.Signals[f"SIG{self.signal}"]) if self.signal else None


class ConvertStep(Step):
    convert: ConvertSpec

    @model_validator(mode="after")
    def _check(self) -> "ConvertStep":
        if self.hang_timeout:
            raise ValueError("hang_timeout is not for conversions")
        return self


class TrainStep(Step):
    train: TrainSpec


class EnsembleStep(ItemStep):
    train: Template
    foreach: Foreach
    ranks: Count | Literal["all"] = Field(default=1, description="Of one member.")
    isolate: bool = Field(default=False, description="Start new processes for every member.")


class ScriptStep(Step):
    train: ScriptSpec
    inputs: Texts = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _has_no_items(cls, data: Any) -> Any:
        if isinstance(data, dict) and "foreach" in data:
            raise refusal({("foreach",): "an ensemble needs a model; to vary a script, use a run step's foreach"})
        return data


class PredictStep(Step):
    predict: PredictSpec


class SearchStep(Step):
    search: SearchSpec


class CommandSearchStep(CommandStep):
    search: CommandSearchSpec

    @model_validator(mode="before")
    @classmethod
    def _keys_are_in_place(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(search := data.get("search"), dict):
            problems: dict[Place, str] = {
                ("search", key): "this is a key of the step; move it beside search"
                for key in search.keys() & CommandStep.model_fields.keys()
            }
            if problems := problems | ({("ranks",): "a trial's ranks go in search.ranks"} if "ranks" in data else {}):
                raise refusal(problems)
        return data

    @model_validator(mode="after")
    def _check(self) -> "CommandSearchStep":
        if self.hang_timeout:
            raise ValueError("hang_timeout is for a single command; `timeout` limits a trial")
        self._check_ranks(self.ranks)
        return self

    @property
    def run(self) -> str | list[str]:
        return self.search.run

    @property
    def ranks(self) -> int | None:
        return self.search.ranks

    @property
    def signal_number(self) -> None:
        """A trial that is interrupted starts again, so it gets no warning."""


STEP_MODELS: dict[str, type[Step]] = {
    "run": RunStep,
    "convert": ConvertStep,
    "train": TrainStep,
    "predict": PredictStep,
    "search": SearchStep,
}
"""By the key that names the kind."""
KIND_MODELS: dict[str, type[Step]] = {
    **STEP_MODELS,
    "script": ScriptStep,
    "ensemble": EnsembleStep,
    "command search": CommandSearchStep,
}
"""A train step with `script` is a kind of its own, and so are one with `foreach` and a search with `run`."""
