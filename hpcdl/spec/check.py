"""Finds the mistakes in a workflow's steps before anything runs."""

import ast
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import is_installed
from hpcdl.spec.collate import SUFFIXES
from hpcdl.spec.document import Place
from hpcdl.spec.ensemble import member_keys, problems_of_members
from hpcdl.spec.feedback import Feedback
from hpcdl.spec.foreach import Item, describe_item, table_warnings
from hpcdl.spec.framework import framework_of, misplaced_keys
from hpcdl.spec.references import REFERENCE, BadReference, descend, is_deferred, references_in
from hpcdl.spec.shell import compile_script
from hpcdl.spec.steps import (
    CommandSearchStep,
    ConvertStep,
    EnsembleStep,
    ItemStep,
    PredictStep,
    RunStep,
    ScriptStep,
    SearchStep,
    Step,
    TrainStep,
)
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.spec.validation import Mistakes, problems_with
from hpcdl.spec.workflow import Problem, StepSource, Workflow

_CAN_BE_UNBALANCED = re.compile(r"""['"`(){}\[]|\b(if|for|while|until|case|then|do|fi|done|esac)\b|[|&<>]\s*$""")


@dataclass
class Checked:
    """What is known of the steps before any has run. A step's output and results still stand as references."""

    steps: dict[str, Step] = field(default_factory=dict)
    """Lacks the steps whose keys take their type from the results of another."""
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    items: dict[str, list[Item]] = field(default_factory=dict)
    functions: set[str] = field(default_factory=set)
    late: set[str] = field(default_factory=set)
    """Steps that come `after` another, which may make files for them outside its output."""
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
            _find_function(reference, workflow.folder)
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
        if isinstance(script := getattr(step, key, None), str) and (problem := _bash_syntax(script)):
            yield ("search", key) if key == "run" and isinstance(step, CommandSearchStep) else (key,), problem
    if (
        isinstance(step, ScriptStep)
        and isinstance(words := step.train.script, str)
        and (problem := _bash_syntax(words))
    ):
        yield ("train", "script"), problem
    if isinstance(step, RunStep):
        yield from _check_run(workflow, source, step, checked)
    elif isinstance(step, EnsembleStep):
        yield from _check_ensemble(workflow, source, step, checked, cache(check_function))
    elif isinstance(step, TrainStep | PredictStep):
        yield from _check_data(workflow, step, checked)
    elif isinstance(step, SearchStep):
        yield from _check_search(workflow, step, checked)
    elif isinstance(step, CommandSearchStep):
        yield from _check_command_search(source, step, checked)
    elif isinstance(step, ConvertStep) and source.round:
        checked.warnings += _shifting_splits(workflow, source, step)


def _shifting_splits(workflow: Workflow, source: StepSource, step: ConvertStep) -> Iterator[str]:
    """For a dataset that grows with the rounds. Each conversion also says whether samples did move."""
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
    value = (
        workflow.resolver.value_of(name, source.round, _as_reference)
        if name.startswith("round.")
        else _as_reference(name)
    )
    return any(".results." in inner for _, inner in references_in(value))


def _check_own_reference(source: StepSource, place: Place, name: str) -> str | None:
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
    """Whether the command can take the shared values, and those that references in `scope` find in each item."""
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
    parameters = cache(partial(_parameters, folder=workflow.folder))
    check = cache(lambda keys: list(_check_model(workflow, TrainSpec.model_validate_json(keys), checked, parameters)))
    for item, keys in zip(items, members, strict=True):
        train = TrainSpec.model_validate(keys)
        alike = train.model_copy(update={"seed": 0, "args": dict.fromkeys(train.args)})
        for problem in check(json.dumps(alike.dump())):
            found.setdefault(problem, []).append(item)
    for (place, text), those in found.items():
        yield ("train", *place), text if len(those) == len(items) else f"with {describe_item(those[0])}: {text}"
    init = members[0].get("init")
    if init and isinstance(_maker(init, checked), EnsembleStep) and all(keys["init"] == init for keys in members):
        theirs = len(checked.items.get(init.removeprefix("$(steps.").removesuffix(".out)"), items))
        if theirs < len(items):
            text = f"each of the {len(items)} members would start from its own in {init}, which has only {theirs}"
            yield ("train", "init"), text


@cache
def _bash_syntax(command: str) -> str | None:
    if not _CAN_BE_UNBALANCED.search(REFERENCE.sub("", command)):
        return None
    try:
        argv, text = ["bash", "-n", "-O", "extglob"], compile_script(command).text
        answer = subprocess.run(argv, input=text, capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return f"bash cannot read its {answer.stderr.splitlines()[0].partition(': ')[2]}" if answer.returncode else None


def _maker(path: str, checked: Checked) -> Step | None:
    return checked.steps.get(path.removeprefix("$(steps.").removesuffix(".out)")) if is_deferred(path) else None


def _check_data(workflow: Workflow, step: TrainStep | PredictStep, checked: Checked) -> Iterator[Problem]:
    """Compares the names that a step uses with those that the steps before it will make."""
    if isinstance(step, TrainStep):
        if step.train.init and isinstance(_maker(step.train.init, checked), EnsembleStep):
            yield ("train", "init"), f"this is an ensemble; name one of its members, as in {step.train.init}/0000"
        yield from ((("train", key), text) for key, text in _check_training(workflow, step.train, checked))
        return
    maker = _maker(step.predict.model, checked)
    if isinstance(maker, ScriptStep):
        yield ("predict", "model"), "a script does not say which fields its model takes; predict in a run step instead"
    if isinstance(maker, ConvertStep | PredictStep | SearchStep | CommandSearchStep):
        hint = f"; a search's best model is {step.predict.model}/best" if isinstance(maker, SearchStep) else ""
        yield ("predict", "model"), f"this is not the output of a train step{hint}"
    if isinstance(_maker(step.predict.data, checked), TrainStep | EnsembleStep | PredictStep | SearchStep):
        yield ("predict", "data"), "this is not a converted dataset"


def _check_training(workflow: Workflow, train: TrainSpec, checked: Checked) -> Iterator[tuple[str, str]]:
    if not is_deferred(train.model):
        yield from misplaced_keys(train, framework_of(train, workflow.folder))
    dataset = _maker(train.data, checked)
    if isinstance(dataset, TrainStep | EnsembleStep | PredictStep | SearchStep):
        yield "data", "this is not a converted dataset"
    if isinstance(dataset, ConvertStep) and not dataset.convert.like:
        stored = [name for name, spec in dataset.convert.fields.items() if spec.store]
        masked = [name for name in stored if dataset.convert.fields[name].missing == "mask"]
        stored += [f"{name}@mask" if f"{name}_mask" in stored else f"{name}_mask" for name in masked]
        ragged = [name for name, spec in dataset.convert.fields.items() if spec.store and spec.ragged]
        added = {name + suffix: how for name in ragged for how, suffix in SUFFIXES.items()}
        stored += [name for name, how in added.items() if how == train.collate]
        for key in ("inputs", "targets", "weights"):
            for name in field_names(getattr(train, key)):
                if name not in stored and name in added:
                    yield key, f"batches have '{name}' only with 'collate: {added[name]}'"
                elif name not in stored and not is_deferred(name):
                    yield key, f"the dataset has no field '{name}'{suggest(name, stored)}"
        if train.rolls_out:
            yield from (("rollout", problem) for problem in _unfit_for_rollout(train, dataset))


def _unfit_for_rollout(train: TrainSpec, dataset: ConvertStep) -> Iterator[str]:
    recipe = {name: spec.dump() for name, spec in dataset.convert.fields.items()}
    inputs, targets = field_names(train.inputs), field_names(train.targets)
    if set(targets) <= set(recipe) and not is_deferred([recipe, inputs]):
        try:
            Feedback(recipe, inputs, targets)
        except HpcdlError as error:
            yield str(error).removeprefix("rollout: ")


def _check_search(workflow: Workflow, step: SearchStep, checked: Checked) -> Iterator[Problem]:
    def place(*keys: str) -> Place:
        varied = next((key for key in (".".join(keys), keys[0]) if key in step.search.space), None)
        return ("search", "space", varied) if varied else ("search", "train", *keys)

    parameters = cache(partial(_parameters, folder=workflow.folder))
    for train in step.search.examples:
        yield from ((place(*keys), text) for keys, text in _check_model(workflow, train, checked, parameters))


def _check_model(
    workflow: Workflow, train: TrainSpec, checked: Checked, parameters: Callable[[str], list[str] | None]
) -> Iterator[Problem]:
    """One of a step's many trainings, with the names in its `args`."""
    yield from (((key,), text) for key, text in _check_training(workflow, train, checked))
    known = None if is_deferred(train.model) or is_installed(train.model) else parameters(train.model)
    for name in train.args:
        if known is not None and name not in known:
            yield ("args", name), f"{train.model} takes no '{name}'{suggest(name, known)}"


def _parameters(reference: str, folder: Path) -> list[str] | None:
    """The keywords that a function takes, if its text leaves no doubt about them."""
    file, _, name = reference.rpartition(":")
    tree = ast.parse((folder / os.path.expanduser(file)).read_bytes())
    named = [node for node in ast.walk(tree) if name in (getattr(node, key, None) for key in ("name", "asname"))]
    rebound = any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(tree))
    if rebound or len(named) != 1 or not isinstance(function := named[0], ast.FunctionDef) or function not in tree.body:
        return None
    if function.decorator_list or function.args.kwarg:
        return None
    return [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]


def _find_function(reference: str, folder: Path) -> None:
    """Reads the file without running it, as it may import TensorFlow."""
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
