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
from hpcdl.spec.scale import DEFAULT_NODES, ScaleSpec
from hpcdl.spec.script import ScriptSpec
from hpcdl.spec.search import CommandSearchSpec, SearchSpec
from hpcdl.spec.site import Size
from hpcdl.spec.software import Software
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import error_at_places

TEMPLATE_KEYS = ("run", "setup", "env", "inputs")
"""The keys whose references are filled in inside the job, where `item` and `self` are known."""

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
    """The number of nodes that the step works on."""
    gpus: Natural | None = None
    """The GPUs on each node. A training gets one rank for each. Asking for one or more, or for `cores`, lets other jobs
    [share the node](resources.md#part-of-a-node-or-whole-nodes). Default: all of a whole node; none if only `cores` is
    given."""
    cores: Count | None = None
    """The cores on each node, which are divided among the step's processes there. Default: all of a whole node, or the
    share that goes with `gpus`."""
    memory: Size | None = None
    """The memory on each node, such as `32GB` or `30GiB`. Default: all of a whole node, or the share that goes with
    `gpus` or `cores`."""
    ranks_per_node: Count | None = None
    """The number of ranks (parallel processes) on each node. Default: one for each of the step's GPUs on a node, or
    else 1."""
    walltime: Duration | None = None
    """The time limit of one job, such as `2h`. A step that saves its progress continues in further jobs. Default: the
    site's `default_walltime`; no limit on `local`."""
    queue: str | None = None
    """The queue (on Slurm, the partition) to submit to. `local` ignores it. Default: the site's `queue`, or the first
    of its `queues` that fits."""
    pool: str | None = None
    """The kind of node, by its name in the site's [`pools`](sites.md#kinds-of-node). `local` ignores it."""
    spare_nodes: Natural = 0
    """Extra nodes in the job, each of which replaces a node that fails. They are idle until then, except that steps
    with `foreach`, searches and conversions use them from the start."""
    min_nodes: Count | None = None
    """The fewest nodes with which the job continues after nodes have failed. Default: `nodes`; 1 for steps with
    `foreach`, searches and conversions."""

    @model_validator(mode="after")
    def _check(self) -> "Resources":
        if (self.min_nodes or 0) > self.nodes:
            raise ValueError(f"min_nodes is {self.min_nodes}, which is more than nodes ({self.nodes})")
        return self


class Step(Model):
    """The keys that every kind of step has."""

    stage: str = "auto"
    """Where to [copy the step's data](staging.md) before it starts: the name of one of the site's storage tiers,
    `none`, or `auto`. `auto` takes the first tier, and copies nothing if the data does not fit. On `local`, the name of
    another site's tier means `auto`."""
    after: Texts = Field(default_factory=list)
    """Steps to wait for, in addition to those that this step refers to. Use it when a step writes files outside its
    output folder."""
    env: dict[Annotated[str, AfterValidator(_variable_name)], Word] = Field(default_factory=dict)
    """Environment variables for the step's commands, ranks and conversion workers."""
    secrets: Annotated[
        list[Annotated[str, AfterValidator(_variable_name)]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    """Names of variables in your shell that the step needs. Their values [are never shown](secrets.md), and a new value
    reruns nothing."""
    software: Software | None = None
    """The [virtual environment, conda environment or container](software.md) to run in. Default: the site's `software`,
    or else hpcdl's own environment."""
    setup: Annotated[str, BeforeValidator(_lines, json_schema_input_type=str | list[str])] = ""
    """Shell lines, such as `module load`, that run once in each job after the site's `setup`. The variables, functions,
    working folder and `ulimit`s that they set reach the step's commands."""
    retries: Natural = 0
    """How often to try again after an error in your own code or command. With `foreach`, it counts for each item or
    member. Lost nodes and time limits do not use it up."""
    hang_timeout: Duration | None = None
    """How long a training may go without a training step, or a command without output, before it [is taken to
    hang](recovery.md#hangs) and is restarted. Default: for a training, 10 minutes or ten times its slowest step,
    whichever is longer; no limit for a command."""
    launcher: str | None = None
    """The program that starts the step's ranks: `srun`, `mpiexec`, `mpirun`, `jsrun` or a path to one. Set it for a
    program that was built with an MPI of its own. Default: the site's."""
    resources: Resources = Field(default_factory=Resources)
    """The [nodes, GPUs, cores, memory and time](resources.md) that the step's job asks for."""


class ItemStep(Step):
    """A step that can have items."""

    foreach: Foreach | None = None
    """The [items](run-step.md#running-a-command-for-many-items): the command runs once for each, all in one job, and
    gets its values as `$(item.NAME)`. It is a mapping of names to lists, a list of mappings, or a CSV file."""
    allow_failures: Natural | Annotated[str, AfterValidator(_share)] = 0
    """How many items of `foreach` may fail without failing the step: a number, or a share such as `2%`."""

    def items(self, folder: Path) -> list[Item] | None:
        return None if self.foreach is None else expand(self.foreach, folder, typed=isinstance(self, EnsembleStep))

    def failures_allowed(self, items: int) -> int:
        if isinstance(self.allow_failures, int):
            return self.allow_failures
        return math.floor(items * float(self.allow_failures[:-1]) / 100 + 1e-9)


class CommandStep(Step):
    """A step that runs a command of the user's."""

    inputs: Texts = Field(default_factory=list)
    """Files, folders or globs that the command reads. A change to one reruns the step. If the entry contains
    `$(item.X)`, only that item reruns."""
    data: str | None = None
    """A folder to [copy to the nodes](staging.md). The command gets the copy as `$(self.data)`. A change in the folder
    reruns the step."""
    cores: Count | None = None
    """The cores of one command, item or trial, summed over its ranks. Default: an equal share among those that run at
    the same time."""
    gpus: Natural | None = None
    """The GPUs of one command, item or trial, summed over its ranks. With `0` it sees no GPU. Default: with `ranks`,
    one for each rank if the job has GPUs; without, all the step's GPUs on its node."""
    gpu_binding: Literal["own", "local_rank"] | None = None
    """[Which GPUs a rank sees](resources.md#which-gpu-a-rank-sees): only its own (`own`), or all of the command's on
    its node, as under `torchrun` (`local_rank`). Default: chosen by reading the command's Python code."""
    timeout: Duration | None = None
    """The longest time that one command, item or trial may take, such as `30m`. It then counts as failed."""

    def _check_ranks(self, ranks: object) -> None:
        if self.gpu_binding == "local_rank" and not ranks:
            raise ValueError("gpu_binding: local_rank is for a command with ranks")
        if self.launcher and not ranks:
            raise ValueError("launcher starts ranks, so it needs ranks")


class RunStep(CommandStep, ItemStep):
    run: Word | list[Word]
    """The command: a bash script, or a list of arguments. A script runs with `-e -o pipefail`, so it stops at its first
    error."""
    ranks: Count | Literal["all"] | None = None
    """Starts the command as an MPI program with this many ranks. `all` is `nodes` times `ranks_per_node` of the step's
    `resources`, so by default one for each GPU or node, and not one for each core. Default: one plain process."""
    resumable: bool = False
    """`true` keeps what is in `$(self.out)` when the command is started again, so that it can continue from its own
    checkpoints. Otherwise it starts again in an empty folder."""
    signal: Annotated[str, AfterValidator(_signal_name)] | None = None
    """A signal, such as `USR1`, that all the command's processes get shortly before the time limit. However the command
    exits after that, it continues in the next job. Needs `resumable`."""
    show: bool = False
    """`true` makes `hpcdl run` print the command's output when the step is done. Not with `foreach`."""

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
    """[Converts files](data.md) into a dataset for training."""

    @model_validator(mode="after")
    def _check(self) -> "ConvertStep":
        if self.hang_timeout:
            raise ValueError("hang_timeout is not for conversions")
        return self


class TrainStep(Step):
    train: TrainSpec
    """[Trains](training.md) a PyTorch or Keras model on a dataset."""


class EnsembleStep(ItemStep):
    train: Template
    """The keys of a [training](training.md) with a `model`. Any of them may use `$(item.NAME)`, and so may the step's
    `env`."""
    foreach: Foreach
    """The items, in [any form that a `run` step takes](run-step.md#running-a-command-for-many-items). One member is
    trained for each. The cells of a CSV file are read as YAML values, so `64` is a number."""
    ranks: Count | Literal["all"] = 1
    """The ranks of one member, or `all`. As many members train at a time as the job has ranks for."""
    isolate: bool = False
    """`true` starts new processes for every member. Otherwise the [processes are
    reused](search.md#processes-are-reused-between-trials), unless the members' `env` differs."""


class ScriptStep(Step):
    train: ScriptSpec
    """Trains with an [unchanged Keras script](scripts.md), named by `script`."""
    inputs: Texts = Field(default_factory=list)
    """Other files, folders or globs that the script reads, such as its settings. A change to one starts the training
    from the beginning."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_items(cls, data: Any) -> Any:
        if isinstance(data, dict) and "foreach" in data:
            raise error_at_places(
                {("foreach",): "an ensemble needs a model; to vary a script, use a run step's foreach"}
            )
        return data


class PredictStep(Step):
    predict: PredictSpec
    """[Runs a trained model](forecasts.md) over a dataset, and scores its predictions."""


class ScaleStep(Step):
    scale: ScaleSpec
    """Predicts a training's time and cost on many nodes from short runs on a few. See [Sizing](sizing.md)."""

    @model_validator(mode="before")
    @classmethod
    def _ask_for_the_most_nodes(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(data.get("scale"), dict)):
            return data
        counts, resources = data["scale"].get("nodes", DEFAULT_NODES), data.get("resources", {})
        try:
            return data | {"resources": {"nodes": max(1, *map(int, counts)), **resources}}
        except (TypeError, ValueError, OverflowError):  # the keys' own checks name the mistake
            return data

    @model_validator(mode="after")
    def _check(self) -> "ScaleStep":
        if self.resources.nodes != (most := self.scale.nodes[-1]):
            raise error_at_places(
                {("resources", "nodes"): f"the job needs the largest of scale.nodes ({most}); leave this out"}
            )
        if self.resources.min_nodes:
            raise error_at_places({("resources", "min_nodes"): "a timing needs all its nodes; use spare_nodes"})
        return self


class SearchStep(Step):
    search: SearchSpec
    """[Searches](search.md) for the best settings of a training."""


class CommandSearchStep(CommandStep):
    search: CommandSearchSpec
    """[Searches](search.md#searching-over-any-command) for the best settings of a command, named by `run`."""

    @model_validator(mode="before")
    @classmethod
    def _keys_are_in_place(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(search := data.get("search"), dict):
            problems: dict[Place, str] = {
                ("search", key): "this is a key of the step; move it beside search"
                for key in search.keys() & CommandStep.model_fields.keys()
            }
            if problems := problems | ({("ranks",): "a trial's ranks go in search.ranks"} if "ranks" in data else {}):
                raise error_at_places(problems)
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
        """None: a trial gets no warning of the time limit, since it cannot resume."""


STEP_MODELS: dict[str, type[Step]] = {
    "run": RunStep,
    "convert": ConvertStep,
    "train": TrainStep,
    "predict": PredictStep,
    "search": SearchStep,
    "scale": ScaleStep,
}
"""The model of each kind of step, by the key that names the kind."""
KIND_MODELS: dict[str, type[Step]] = {
    **STEP_MODELS,
    "script": ScriptStep,
    "ensemble": EnsembleStep,
    "command search": CommandSearchStep,
}
"""STEP_MODELS, and the kinds without a key of their own: `train` with `script` or `foreach`, `search` with `run`."""
