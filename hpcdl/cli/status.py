"""`hpcdl status`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from hpcdl.cli.common import LatestDirArgument, latest_run, print_table, short_path
from hpcdl.report.wording import number, shortened

if TYPE_CHECKING:
    from hpcdl.engine.round_status import RepeatView

_MOST_ROUNDS, _MOST_KEYS_PER_STEP = 8, 4


def status(
    dir: LatestDirArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
) -> None:
    """Show how a run stands."""
    from hpcdl.cli.describe import detail, elapsed, failure_lines
    from hpcdl.engine.status import view_run
    from hpcdl.store.run_dir import RunDir

    view = view_run(RunDir(dir or latest_run()))
    if as_json:
        print(json.dumps(view.as_json(), indent=2))
        return
    site = view.plan.site.get("name", "local")
    print(f"{view.plan.name} on site {site}, in {short_path(view.folder.path)}: {view.state}")
    rows = [("STEP", "STATE", "ATTEMPTS", "TIME", "")]
    rows += [(name, s.state, str(len(s.attempts)), elapsed(s), detail(s)) for name, s in view.reached.items()]
    print_table(rows)
    for repeat in view.repeats:
        print(f"\n{repeat.name}: {repeat.summary}")
        _print_results(repeat)
    for name, step in view.steps.items():
        if lines := failure_lines(view, name):
            print(f"\n{name} met:", *lines, sep="\n  ")
        if step.state == "failed" and "\n" in step.message:
            print(f"\n{name}: {step.message}")


def _print_results(repeat: "RepeatView") -> None:
    found = [
        (shortened(f"{step}: {key if key.isprintable() else ascii(key)}", 40), series)
        for step, keys in repeat.results.items()
        for key, series in list(keys.items())[:_MOST_KEYS_PER_STEP]
    ]
    if rounds := sorted({at for _, series in found for at in series})[-_MOST_ROUNDS:]:
        rows = [[label, *(number(series[at]) if at in series else "" for at in rounds)] for label, series in found]
        print_table([["ROUND", *map(str, rounds)], *rows])
