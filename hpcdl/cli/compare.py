"""`hpcdl compare`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcdl.cli.common import print_table, short_path
from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.report.differences import ComparedRow

_WIDEST_CELL = 40
_HASH_DIGITS = 8


def compare(
    dirs: Annotated[list[Path], typer.Argument(metavar="DIR DIR...", help="Run directories.", show_default=False)],
    diff: Annotated[bool, typer.Option("--diff", help="Also show the lines of code that differ.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
) -> None:
    """Show what differs between runs, beside their results."""
    from hpcdl.engine.provenance import RunProvenance
    from hpcdl.engine.status import view_run
    from hpcdl.report.differences import RunComparison
    from hpcdl.store.run_dir import RunDir

    if len(dirs) < 2:
        raise HpcdlError("name at least two run directories to compare")
    if diff and as_json:
        raise HpcdlError("choose one of --diff and --json")
    folders = list(map(RunDir, dirs))
    comparison = RunComparison([RunProvenance(view_run(folder)) for folder in folders])
    if as_json:
        paths = [str(folder.path) for folder in folders]
        differences = [_as_json(row, paths) for row in comparison.differences]
        results = [_as_json(row, paths) for row in comparison.results]
        notes = [{"dir": paths[number], "text": text} for number, text in comparison.notes]
        print(json.dumps({"dirs": paths, "differences": differences, "results": results, "notes": notes}, indent=2))
        return
    labels = [short_path(folder.path) for folder in folders]
    if comparison.differences:
        _print_rows("DIFFERENCES", comparison.differences, labels)
    else:
        print("No param, key, item, file or piece of code is known to differ.")
    if diff:
        print("", *map(_printable, comparison.code_changes(labels)), sep="\n")
    if comparison.results:
        print()
        _print_rows("RESULTS", comparison.results, labels)
    if comparison.notes:
        print("", *(_printable(f"In {labels[number]}, {text}.") for number, text in comparison.notes), sep="\n")


def _as_json(row: "ComparedRow", paths: Sequence[str]) -> dict[str, Any]:
    from hpcdl.engine.provenance import NoValue

    values = dict(zip(paths, row.values, strict=True))
    known = {path: value for path, value in values.items() if not isinstance(value, NoValue)}
    known = json.loads(json.dumps(known), parse_constant=str)  # JSON has no NaN
    unknown = [path for path, value in values.items() if value is NoValue.UNKNOWN]
    return {"what": row.what, "step": row.step, "name": row.name, "values": known, "unknown": unknown}


def _print_rows(title: str, rows: Sequence["ComparedRow"], labels: Sequence[str]) -> None:
    """Prints a table. Rows whose values are too long for a column follow it, with a line for each run."""
    table, long = [[title, "", *labels]], []
    for row in rows:
        head, cells = [row.step or "", _printable(f"{row.what} {row.name}".rstrip())], _cells(row)
        if max(map(len, cells)) > _WIDEST_CELL:
            long.append((head, cells))
        else:
            table.append([*head, *cells])
    print_table(table)
    for head, cells in long:
        print("  ".join(filter(None, head)))
        print_table([["", label, cell] for label, cell in zip(labels, cells, strict=True)])


def _cells(row: "ComparedRow") -> list[str]:
    """A row's values as text, as short as they can be while different values look different."""
    from hpcdl.engine.provenance import NoValue

    def exact(value: Any) -> str:
        return value.value if isinstance(value, NoValue) else _printable(json.dumps(value, ensure_ascii=False))

    def short(value: Any) -> str:
        if isinstance(value, str) and value.strip() == value != "" and value.isprintable():
            return value[:_HASH_DIGITS] if row.what in ("code", "file") else value
        if value is True and row.what in ("step", "item"):
            return "yes"
        if row.what == "result" and isinstance(value, list):
            return f"[{', '.join(map(short, value))}]"
        return f"{value:.6g}" if row.what == "result" and isinstance(value, float) else exact(value)

    cells, exact_cells = list(map(short, row.values)), list(map(exact, row.values))
    return cells if len(set(cells)) == len(set(exact_cells)) else exact_cells


def _printable(text: str) -> str:
    """Text with its control characters escaped, so that someone else's run cannot steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\t" else ascii(letter)[1:-1] for letter in text)
