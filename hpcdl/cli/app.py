"""The `hpcdl` command. Each command imports what it needs when it runs, so that all start quickly."""

from typing import Annotated

import typer

from hpcdl.cli import (
    cancel,
    clean,
    compare,
    doctor,
    init,
    inspect,
    launch,
    logs,
    report,
    run,
    schema,
    sites,
    stage,
    status,
    sync,
    validate,
)
from hpcdl.cli.exit_codes import run_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    run.run,
    status.status,
    logs.logs,
    report.report,
    compare.compare,
    sync.sync,
    cancel.cancel,
    clean.clean,
    validate.validate,
    init.init,
    inspect.inspect,
    schema.schema,
    sites.sites,
    doctor.doctor,
    stage.stage,
):
    app.command()(command)
app.command(context_settings=launch.SETTINGS)(launch.launch)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hpcdl {version('hpcdl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Workflows for scientific deep learning, from a laptop to a supercomputer."""


def main() -> None:
    run_command(lambda: app(prog_name="hpcdl"))
