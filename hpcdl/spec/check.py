"""Finds the mistakes in a workflow's steps before anything runs."""

import json
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.check_training import TrainingChecks, step_that_makes
from hpcdl.spec.document import Place, Problem
from hpcdl.spec.ensemble import member_keys, problems_of_members
from hpcdl.spec.foreach import Item, describe_item
from hpcdl.spec.item_table import table_warnings
from hpcdl.spec.python_source import check_function_exists
from hpcdl.spec.references import REFERENCE, BadReference, descend, is_deferred, references_in
from hpcdl.spec.shell import compile_script
from hpcdl.spec.steps import (
    CommandSearchStep,
    ConvertStep,
    EnsembleStep,
    ItemStep,
    PredictStep,
    RunStep,
    ScaleStep,
    ScriptStep,
    SearchStep,
    Step,
    TrainStep,
)
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import Mistakes, problems_with
from hpcdl.spec.workflow import StepSource, Workflow

_CAN_BE_UNBALANCED = re.compile(r"""['"`(){}\[]|\b(if|for|while|until|case|then|do|fi|done|esac)\b|[|&<>]\s*$""")


@dataclass
class Checked:
    """What is known of the steps before any has run. A step's output and results still stand as references."""

    steps: dict[str, Step] = field(default_factory=dict)
    """By name. A step is absent if its keys cannot be validated until another step has given its results."""
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each step, the values of the references that its job fills in."""
    items: dict[str, list[Item]] = field(default_factory=dict)
    functions: set[str] = field(default_factory=set)
    """Every `file.py:function` that the steps name."""
    late: set[str] = field(default_factory=set)
    """Steps that have `after`, or follow one that has. Their input files may not exist yet."""
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _as_reference(name: str) -> str:
    return f"$({name})"


def check_workflow(workflow: Workflow) -> Checked:
    checked = Checked(problems=list(workflow.problems))
    for source in workflow.steps.values():
        if source.after or checked.late.intersection(source.needs):
            checked.late.add(source.name)
        if source.kind:
            problems = _check_step(workflow, source, checked)
            checked.problems += [((*source.place, *place), text) for place, text in problems]
    return checked


def _check_step(workflow: Workflow, source: StepSource, checked: Checked) -> Iterator[Problem]:
    def check_function(reference: str) -> str:
        if not is_deferred(reference):
            check_function_exists(reference, workflow.folder)
            checked.functions.add(reference)
        return reference

    bad_references = list(_check_references(workflow, source))
    yield from bad_references
    try:
        step, values = workflow.resolve(source.name, _as_reference, check_function)
    except Mistakes as mistakes:
        unknown = [
            place
            for place, name in source.references
            if not _is_command(place) and place not in dict(bad_references) and _takes_results(workflow, source, name)
        ]
        for place, text in mistakes.problems:
            inner = place[len(source.place) :]
            depends_on_results = any(inner[: len(other)] == other[: len(inner)] for other in unknown)
            if inner not in dict(bad_references) and (text.startswith("unknown key") or not depends_on_results):
                yield inner, text
        return
    checked.steps[source.name], checked.values[source.name] = step, values
    for key in ("setup", "run"):
        if isinstance(script := getattr(step, key, None), str) and (problem := _bash_syntax_error(script)):
            yield ("search", key) if key == "run" and isinstance(step, CommandSearchStep) else (key,), problem
    if (
        isinstance(step, ScriptStep)
        and isinstance(words := step.train.script, str)
        and (problem := _bash_syntax_error(words))
    ):
        yield ("train", "script"), problem
    trainings = TrainingChecks(workflow.folder, checked.steps)
    if isinstance(step, RunStep):
        yield from _check_run(workflow, source, step, checked)
    elif isinstance(step, EnsembleStep):
        yield from _check_ensemble(workflow, source, step, checked, cache(check_function))
    elif isinstance(step, TrainStep):
        yield from _under("train", trainings.training(step.train))
    elif isinstance(step, PredictStep):
        yield from _under("predict", trainings.prediction(step.predict))
    elif isinstance(step, SearchStep):
        yield from _under("search", trainings.search(step.search))
    elif isinstance(step, ScaleStep):
        yield from _under("scale", _under("train", trainings.one_of_many(step.scale.train)))
    elif isinstance(step, CommandSearchStep):
        yield from _check_command_search(source, step, checked)
    elif isinstance(step, ConvertStep) and source.round:
        checked.warnings += _warn_of_moving_samples(workflow, source, step)


def _under(key: str, problems: Iterable[Problem]) -> Iterator[Problem]:
    return (((key, *place), text) for place, text in problems)


def _warn_of_moving_samples(workflow: Workflow, source: StepSource, step: ConvertStep) -> Iterator[str]:
    """Warnings if a dataset that grows with the rounds will move samples from one split to another."""
    spec, at = step.convert, (*source.place, "convert")
    grows = [is_deferred(entry.glob) and ".rounds)" in entry.glob for entry in spec.files if not entry.split]
    if len(spec.split) < 2 or spec.periods or not any(grows):
        return
    effect = "so samples move between the splits from round to round"
    if (method := spec.split_by or ("order" if spec.join else "file")) != "file":
        problem = f"all rows are split anew each time ({method}), {effect}; split_by: file keeps them"
        yield workflow.document.describe((*at, "split_by"), problem)
    elif any(grows[:-1]):
        problem = f"new files come before others, {effect}; name the rounds' files last, and in one glob"
        yield workflow.document.describe((*at, "files"), problem)


def _is_command(place: Place) -> bool:
    return place[0] == "run" or place[:2] == ("search", "run")


def _check_references(workflow: Workflow, source: StepSource) -> Iterator[Problem]:
    for place, name in source.references:
        if name.startswith(("item.", "self.", "trial.")):
            if problem := _check_own_reference(source, place, name):
                yield place, f"$({name}){problem}"
        else:
            try:
                workflow.resolver.value_of(name, source.round, _as_reference)
            except BadReference as error:
                yield place, str(error)


def _takes_results(workflow: Workflow, source: StepSource, name: str) -> bool:
    """Whether a reference's value comes from a step's `results.json`, so that its type is not known yet."""
    value = (
        workflow.resolver.value_of(name, source.round, _as_reference)
        if name.startswith("round.")
        else _as_reference(name)
    )
    return any(".results." in inner for _, inner in references_in(value))


def _check_own_reference(source: StepSource, place: Place, name: str) -> str | None:
    """What is wrong with a reference to `item`, `self` or `trial` in this place, as the end of a sentence."""
    if name.startswith("trial."):
        if source.kind != "command search":
            return " needs a search with run"
        return None if _is_command(place) or place[0] == "env" else " can only stand in search.run and env"
    if name.startswith("item."):
        if "foreach" not in source.data:
            return " needs foreach"
        if source.kind in ("ensemble", "script"):
            return None if place[0] in ("train", "env") else " can only stand in train and env"
        return None if place[0] in ("run", "env", "inputs") else " can only stand in run, env and inputs"
    if name not in ("self.out", "self.data"):
        return f" is unknown{suggest(name, ['self.out', 'self.data'])}"
    if place[:2] == ("train", "script"):
        return None if name == "self.out" or "data" in source.data["train"] else " needs a folder in train.data"
    if name == "self.data" and (not _is_command(place) or "data" not in source.data):
        return " can only stand in run, in a step that names a folder in data"
    return None if _is_command(place) or place[0] == "env" else " can only stand in run and env"


def _check_run(workflow: Workflow, source: StepSource, step: RunStep, checked: Checked) -> Iterator[Problem]:
    if step.foreach is not None:
        yield from _check_items(workflow, source, step, checked)
    items = checked.items.get(source.name, [])
    yield from ((("run",), text) for text in _check_words(step.run, checked.values[source.name], "item.", items))


def _check_words(command: str | list[str], values: dict[str, Any], scope: str, items: list[Item]) -> Iterator[str]:
    """Problems with passing values to a command: the step's own, and each item's for references in `scope`."""
    script = compile_script(command)
    for name in script.variables:
        try:
            if name in values and not is_deferred(values[name]):
                script.word(name, values.__getitem__)
            for item in items if name.startswith(scope) else ():
                script.word(name, partial(descend, item, start=1))
        except BadReference as error:
            yield str(error)


def _check_command_search(source: StepSource, step: CommandSearchStep, checked: Checked) -> Iterator[Problem]:
    points = step.search.examples
    for problem in _check_words(step.run, checked.values[source.name], "trial.", points):
        yield ("search", "run"), problem
    used = [(place, name) for place, name in source.references if name.startswith("trial.")]
    for place, name in (each for each in used if each[0][0] == "env"):
        yield from ((place, problem) for problem in _check_words([f"$({name})"], {}, "trial.", points))
    for key in step.search.space:
        if not any(f"{name}.".startswith(f"trial.{key}.") for _, name in used):
            yield ("search", "space", key), f"the command never gets it; use $(trial.{key}) in search.run or env"


def _check_items(workflow: Workflow, source: StepSource, step: ItemStep, checked: Checked) -> Iterator[Problem]:
    reads_files = isinstance(step.foreach, str) or "glob" in str(source.data["foreach"])
    if not is_deferred(step.model_dump(include={"foreach"})):
        try:
            checked.items[source.name] = step.items(workflow.folder) or []
            checked.warnings += table_warnings(step.foreach, workflow.folder) if isinstance(step.foreach, str) else []
        except HpcdlError as error:
            if not (reads_files and source.name in checked.late):
                yield ("foreach",), str(error)
    example = checked.items.get(source.name, [step.foreach])[0]
    for place, name in source.references:
        if name.startswith("item.") and isinstance(example, dict):
            try:
                descend(example, ".".join(name.split(".")[:2]), 1)
            except BadReference as error:
                yield place, str(error)


def _check_ensemble(
    workflow: Workflow, source: StepSource, step: EnsembleStep, checked: Checked, function: Callable[[str], str]
) -> Iterator[Problem]:
    yield from _check_items(workflow, source, step, checked)
    items, values = checked.items.pop(source.name, []), checked.values[source.name]
    if problems := problems_of_members(step.train, values, items, function):
        yield from problems.items()
        return
    members = [member_keys(step.train, values, item) for item in items]
    if not items or any(problems_with(TrainSpec, keys) for keys in members):
        return  # they are known, or take their types, only once other steps have run
    checked.items[source.name] = items
    found: dict[Problem, list[Item]] = {}
    trainings = TrainingChecks(workflow.folder, checked.steps)
    check = cache(lambda keys: list(trainings.one_of_many(TrainSpec.model_validate_json(keys))))
    for item, keys in zip(items, members, strict=True):
        train = TrainSpec.model_validate(keys)
        alike = train.model_copy(update={"seed": 0, "args": dict.fromkeys(train.args)})
        for problem in check(json.dumps(alike.dump())):
            found.setdefault(problem, []).append(item)
    for (place, text), those in found.items():
        yield ("train", *place), text if len(those) == len(items) else f"with {describe_item(those[0])}: {text}"
    init = members[0].get("init")
    if init and isinstance(trainings.maker(init), EnsembleStep) and all(keys["init"] == init for keys in members):
        theirs = len(checked.items.get(step_that_makes(init) or "", items))
        if theirs < len(items):
            text = f"each of the {len(items)} members would start from its own in {init}, which has only {theirs}"
            yield ("train", "init"), text


@cache
def _bash_syntax_error(command: str) -> str | None:
    if not _CAN_BE_UNBALANCED.search(REFERENCE.sub("", command)):
        return None
    try:
        argv, text = ["bash", "-n", "-O", "extglob"], compile_script(command).text
        answer = subprocess.run(argv, input=text, capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return f"bash cannot read its {answer.stderr.splitlines()[0].partition(': ')[2]}" if answer.returncode else None
