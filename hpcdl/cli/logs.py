"""`hpcdl logs`."""

import codecs
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from hpcdl.cli.common import DirArgument
from hpcdl.errors import HpcdlError, suggest

if TYPE_CHECKING:
    from hpcdl.engine.status import RunView
    from hpcdl.store.run_dir import AttemptDir
    from hpcdl.store.secrets import Secrets

_PIECE_BYTES = 1 << 20


def logs(
    dir: DirArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", show_default=False)],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the step ends.")] = False,
    item: Annotated[int | None, typer.Option(min=0, help="The number of an item's folder.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's lines.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, help="Default: the latest.")] = None,
) -> None:
    """Show what a step printed."""
    from hpcdl.engine.status import view_run
    from hpcdl.store.run_dir import RunDir
    from hpcdl.store.secrets import Secrets

    folder = RunDir(dir)
    view = view_run(folder)
    step = _resolve_step_name(view, step, dir)
    printer = _Printer(rank, Secrets.load(folder.secrets))
    while True:
        attempts = [folder.step(step).attempt(one) for one in view.steps[step].attempts]
        is_last = not follow or view.steps[step].state in ("done", "failed", "cancelled", "skipped")
        is_last |= view.state in ("done", "failed", "cancelled") or bool(attempt and attempt < len(attempts))
        if attempt and attempt > len(attempts):
            raise HpcdlError(f"step {step} has had {len(attempts)} attempts, so there is no attempt {attempt}")
        files = _files(attempts[attempt - 1 : attempt] if attempt else attempts, item)
        if is_last and not files:
            raise HpcdlError(
                f"step {step} has not started" if item is None else f"step {step} has no log of item {item}"
            )
        for file, heading in files:
            printer.print_new(file, heading, is_last)
        if is_last:
            break
        time.sleep(0.3)
        view = view_run(folder)
    if rank and not printer.has_printed:
        raise HpcdlError(f"rank {rank} of step {step} printed nothing")


def _resolve_step_name(view: "RunView", name: str, dir: Path) -> str:
    """The step that a name means. A repeated step's name alone means the latest round in which it has run."""
    from hpcdl.spec.references import in_round

    for repeat in view.repeats:
        if name == repeat.name:
            raise HpcdlError(f"{name} is a repeat; name one of its steps: {', '.join(repeat.plan.steps)}")
        if name in repeat.plan.steps:
            rounds = [in_round(name, number) for number in range(repeat.round, 0, -1)]
            return next((one for one in rounds if view.steps[one].attempts), rounds[-1])
    if name not in view.steps:
        raise HpcdlError(f"{dir} has no step '{name}'{suggest(name, view.steps)}")
    return name


def _files(attempts: "list[AttemptDir]", item: int | None) -> list[tuple[Path, str]]:
    from hpcdl.spec.globs import natural_key

    if item is not None:
        return [(log, "") for attempt in attempts if (log := attempt.item_log(f"{item:04}")).exists()][-1:]
    if not attempts:
        return []
    last = attempts[-1]
    items = sorted(last.item_logs.glob("*.log"), key=lambda log: natural_key(log.name))
    return [(last.log, ""), (last.output, ""), *((log, f"item {log.stem}") for log in items)]


class _Printer:
    def __init__(self, rank: int | None, secrets: "Secrets") -> None:
        self.rank, self.secrets = rank, secrets
        self.offsets: dict[Path, int] = {}
        self.heading = ""
        self.has_printed = False

    def print_new(self, path: Path, heading: str, to_the_end: bool) -> None:
        """Prints what a log has gained. Unless `to_the_end`, an unfinished last line is left for the next call."""
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self.offsets.get(path, 0))
            while first := file.readline(_PIECE_BYTES):
                if not (to_the_end or first.endswith(b"\n") or _line_ends(file)):
                    return
                self._print(codecs.iterdecode(chain([first], _rest_of_line(file, first)), "utf-8", "replace"), heading)
                self.offsets[path] = file.tell()

    def _print(self, pieces: Iterator[str], heading: str) -> None:
        first = next(pieces)
        if self.rank is not None:
            label = re.match(r"\[(\d+)\] ", first)
            if (int(label[1]) if label else 0) != self.rank:
                deque(pieces, maxlen=0)
                return
            first = first[label.end() :] if label else first
        if heading and heading != self.heading:
            sys.stdout.write(f"----- {heading} -----\n")
        self.heading, self.has_printed = heading, True
        for piece in self.secrets.hide_in_pieces(chain([first], pieces)):
            sys.stdout.write(piece.removesuffix("\n"))
        sys.stdout.write("\n")


def _rest_of_line(file: BinaryIO, piece: bytes) -> Iterator[bytes]:
    while not piece.endswith(b"\n") and (piece := file.readline(_PIECE_BYTES)):
        yield piece


def _line_ends(file: BinaryIO) -> bool:
    start = file.tell()
    ends = any(piece.endswith(b"\n") for piece in _rest_of_line(file, b""))
    file.seek(start)
    return ends
