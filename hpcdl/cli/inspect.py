"""`hpcdl inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcdl.cli.common import print_table
from hpcdl.errors import HpcdlError
from hpcdl.report.wording import count

if TYPE_CHECKING:
    from hpcdl.data.manifest import Manifest, StoredField

_MOST_SHOWN = 8


def inspect(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A data file, a Zarr store or a converted dataset.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read a dataset and check its checksums.")] = False,
    reader: Annotated[str | None, typer.Option(help="file.py:function that reads the file.")] = None,
) -> None:
    """Describe a data file or a dataset.

    Of a file, it lists the variables and prints a `fields` block to paste.
    """
    from hpcdl.data.manifest import find_manifest

    folder = path.parent if path.name == "manifest.json" else path
    if not path.exists():
        raise HpcdlError(f"{path}: no such file")
    if manifest := find_manifest(folder):
        _show_dataset(folder, manifest, verify)
    elif verify:
        raise HpcdlError(f"{path} has no checksums to verify: it is not a finished dataset")
    else:
        _show_file(path, reader)


def _show_file(path: Path, reader: str | None) -> None:
    from hpcdl.data.overview import overview

    found = overview(path, reader)
    print(f"{path}: {found.kind}\n")
    rows = [(each.name, each.shape_text, each.type, each.units, each.remark) for each in found.variables]
    print_table([("VARIABLE", "SHAPE", "TYPE", "UNITS", ""), *rows])
    if found.coordinates:
        print()
        print_table([("COORDINATE", "ALONG", "VALUES"), *found.coordinates])
    if found.attributes:
        print()
        print_table([("ATTRIBUTE", "VALUE"), *found.attributes.items()])
    if found.fields:
        print(f"\n{found.fields}")


def _show_dataset(folder: Path, manifest: "Manifest", verify: bool) -> None:
    from hpcdl.data.manifest import format_size
    from hpcdl.data.overview import Listed, check_dataset
    from hpcdl.spec.base import as_list

    compression = "" if manifest["compression"] == "none" else f" with {manifest['compression']}"
    print(f"{folder}: dataset in {manifest['container']}{compression}, from {count(len(manifest['files']), 'file')}\n")
    splits = [
        (
            name,
            f"{split['samples']:,}",
            str(len(split["shards"])),
            format_size(sum(s["bytes"] for s in split["shards"])),
        )
        for name, split in manifest["splits"].items()
    ]
    print_table([("SPLIT", "SAMPLES", "SHARDS", "SIZE"), *splits])
    print()
    rows = [("FIELD", "SHAPE", "TYPE", "UNITS", "ENCODING")]
    for name, field in manifest["fields"].items():
        first, *others = _describe_encoding(field)
        clock = [f"clock of {' and '.join(field['clock'])}"] if "clock" in field else []
        kinds: list[str] = [key for key in ("static", "masked", "ragged") if key in field]
        kinds += [f"indexes {field['indexes']}"] if "indexes" in field else []
        first = "; ".join([*kinds, *clock, *filter(None, [first])])
        shape = Listed(name, tuple(field["shape"]), tuple(field["dims"])).shape_text if "dims" in field else ""
        units = _some([each or "?" for each in as_list(field["units"])]) if "units" in field else ""
        rows.append((name, shape or str(tuple(field["shape"])), field["dtype"], units, first))
        rows += [("", "", "", "", line) for line in others]
    print_table(rows)
    checked, problems = check_dataset(folder, manifest, thorough=verify)
    if problems:
        raise HpcdlError("\n  ".join([f"{len(problems)} of {checked} files are damaged:", *problems[:20]]))
    if coordinates := _describe_coordinates(folder, manifest):
        print()
        print_table([("COORDINATE", "OF", "VALUES"), *coordinates])
    if verify:
        print(f"\nAll {checked} files match their checksums.")


def _describe_coordinates(folder: Path, manifest: "Manifest") -> list[tuple[str, str, str]]:
    from hpcdl.data.coordinates import read_arrays
    from hpcdl.data.overview import describe_points

    arrays, fields = read_arrays(folder, manifest), dict[tuple[str, str], list[str]]()
    if time := manifest.get("time"):
        fields[time["name"], describe_points(arrays["time"].reshape(-1, 1), time["units"], time["calendar"])] = [
            "the rows"
        ]
    for name, field in manifest["fields"].items():
        others = f"; others in {count(len(field['own_coordinates']), 'file')}" if "own_coordinates" in field else ""
        for coordinate, stored in field.get("coordinates", {}).items():
            values = describe_points(arrays[stored["array"]], stored["units"]) + others
            fields.setdefault((coordinate, values), []).append(name)
    return [(coordinate, _some(names), values) for (coordinate, values), names in fields.items()]


def _describe_encoding(field: "StoredField") -> list[str]:
    encoding = field["encoding"] or {}
    if classes := encoding.get("classes"):
        return [f"{len(classes):,} classes: " + _some([f"{number} {name}" for number, name in enumerate(classes)])]
    if not (statistics := encoding.get("statistics")):
        return [""]
    axis = "" if encoding["channel_axis"] is None else f", per channel on axis {encoding['channel_axis']}"
    after = " after log1p" if "log1p" in encoding["normalize"] else ""
    numbers = [f"  {key:4} {_some([f'{x:.6g}' for x in statistics[key]])}" for key in ("mean", "std", "min", "max")]
    return [f"{', '.join(encoding['normalize'])}{axis}; in training{after}:", *numbers]


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_MOST_SHOWN]) + ", …" * (len(texts) > _MOST_SHOWN)
