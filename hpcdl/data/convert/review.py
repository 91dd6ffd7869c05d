"""Says how the files of a dataset that an older hpcdl converted would now be read. It writes nothing.

As a program, it takes the step, the workflow's folder and the dataset as a JSON list, and prints the differences.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from hpcdl.data.convert.findings import describe_changes, gather_findings
from hpcdl.data.convert.inputs import find_inputs
from hpcdl.data.convert.recipe import make_recipe
from hpcdl.data.convert.survey import survey
from hpcdl.data.convert.survey_all import survey_all
from hpcdl.data.manifest import read_manifest
from hpcdl.data.sources import like_folder
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec


def differences(spec: ConvertSpec, base: Path, dataset: Path) -> list[str]:
    """Describes how converting the files now would differ from the dataset. Empty if it gives the same samples."""
    folder = like_folder(spec.like, base) if spec.like else None
    recipe = make_recipe(spec, base, (folder, read_manifest(folder)) if folder else None)
    # Values of foreach items have neither coordinates nor units, and only the run knows them.
    fields = {
        name: each for name, each in recipe.fields.items() if "@item." not in json.dumps(each.dump()) or not each.source
    }
    recipe = replace(recipe, fields=fields)
    inputs = find_inputs(spec, base, lambda path: None)
    try:
        found = survey_all(
            spec,
            recipe,
            [(each, each.name) for each in inputs],
            {},
            lambda numbers, reference: survey([inputs[at] for at in numbers], recipe, reference),
        )
    except HpcdlError as error:
        return [f"they would be refused: {error}"]
    results = gather_findings([each.input for each in found.files], found.surveys, found.timeline, 0)
    gaps = [f"no sample would span the gap in time {gap}" for gap in found.timeline.gaps[:1]]
    numbers = [
        f"field '{name}' would hold numbers, not classes"
        for name, stored in read_manifest(dataset)["fields"].items()
        if "classes" in (stored["encoding"] or {}) and name in fields and not fields[name].map
        if any(
            each["rows"] and "U" not in each["forms"][name]["dtype"] for each in found.surveys if name in each["forms"]
        )
    ]
    return [*describe_changes(results), *gaps, *numbers]


if __name__ == "__main__":
    step, *paths = json.load(sys.stdin)
    sys.stdout.write("; ".join(differences(ConvertSpec.model_validate(step), *map(Path, paths))))
