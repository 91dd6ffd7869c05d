"""Surveys all inputs against one reference: the dataset of `like`, or else the first file that has each source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from hpcdl.data.convert.description import ArrayStore, Description
from hpcdl.data.convert.inputs import Input
from hpcdl.data.convert.recipe import Recipe, digest
from hpcdl.data.convert.survey import Survey, SurveyedInput
from hpcdl.data.convert.timeline import Timeline, arrange
from hpcdl.data.convert.times import Times, check_companions
from hpcdl.spec.convert import ConvertSpec

SurveySome = Callable[[list[int], dict[str, Description]], list[Survey]]
"""Surveys the inputs with these numbers against a reference."""


@dataclass(frozen=True)
class SurveyResult:
    """The inputs and their surveys, in the order of the dataset's `files`."""

    files: list[SurveyedInput]
    surveys: list[Survey]
    reference: dict[str, Description]
    timeline: Timeline


def survey_all(
    spec: ConvertSpec,
    recipe: Recipe,
    inputs: Sequence[tuple[Input, str]],
    like: Mapping[str, Description],
    survey: SurveySome,
) -> SurveyResult:
    """Surveys the inputs and puts them in order. Each of `inputs` comes with its identity."""
    order, given = list(range(len(inputs))), [each for each, _ in inputs]
    reference, surveys = _survey_against_reference(order, given, like, survey)
    files, timeline = _arranged(spec, recipe, inputs, surveys)
    # The first file of a series is its earliest, so that the names of the files change nothing.
    used = list(dict.fromkeys(each.number for each in timeline.inputs))
    order = used + sorted(set(order) - set(used))
    if order[0] != 0:
        reference, surveys = _survey_against_reference(order, given, like, survey)
        files, timeline = _arranged(spec, recipe, inputs, surveys)
    places = {number: place for place, number in enumerate(order)}
    timeline.inputs = [replace(each, number=places[each.number]) for each in timeline.inputs]
    if spec.times != "ignore":
        timeline.warnings += check_companions(given, [surveys[at]["companions"] for at in range(len(given))])
    return SurveyResult([files[at] for at in order], [surveys[at] for at in order], reference, timeline)


def _survey_against_reference(
    order: list[int], inputs: Sequence[Input], like: Mapping[str, Description], survey: SurveySome
) -> tuple[dict[str, Description], dict[int, Survey]]:
    reference, surveys, todo = dict(like), dict[int, Survey](), order
    while todo:
        leader, *others = todo
        [surveys[leader]] = survey([leader], reference)
        arrays = ArrayStore.load(surveys[leader]["arrays"])
        for key, record in surveys[leader]["reference"].items():
            reference[key] = replace(
                Description.load(record, arrays), file=inputs[leader].file_of(key.partition("/")[0])
            )
        surveys |= zip(others, survey(others, reference) if others else [], strict=True)
        # These have a source that the leader lacks, so one of them becomes the reference for it.
        todo = [at for at in others if surveys[at]["reference"]]
    return reference, surveys


def _arranged(
    spec: ConvertSpec, recipe: Recipe, inputs: Sequence[tuple[Input, str]], surveys: Mapping[int, Survey]
) -> tuple[list[SurveyedInput], Timeline]:
    files = []
    for number, (given, identity) in enumerate(inputs):
        found = surveys[number]
        # A file that is read as it is keeps the identity, and so the shards, that it had before files were aligned.
        identity = digest(identity, list(found["linked"].values()), *filter(None, [found["adjustments"]]))
        file = SurveyedInput(given, identity, found["rows"], found["notes"], found["adjustments"], number)
        files.append(replace(file, ragged_bytes=found.get("ragged_bytes", 0)))
    times = [Times.load(record) if (record := surveys[each.number]["times"]) else None for each in files]
    if recipe.by_period or any(each.clock for each in recipe.fields.values()):
        others = [Times.load(record) if (record := surveys[each.number]["coordinate"]) else None for each in files]
        files = [replace(each, times=own or other) for each, own, other in zip(files, times, others, strict=True)]
    reaches = any(each.shift or (each.window or 1) > 1 for each in recipe.fields.values())
    return files, arrange(spec, files, times, reaches)
