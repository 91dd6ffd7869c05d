"""Runs a scheduler's commands, which may fail or hang."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.cluster.providers.base import Unanswered
from hpcdl.spec.base import format_duration


class NotInstalled(Unanswered):
    """The command never started."""


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    stdin: str = ""
    folder: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    program: str
    code: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        lines = [line.strip() for line in (self.err.strip() or self.out).splitlines() if line.strip()]
        return "; ".join(lines[:5]) or "no message"

    def failure(self) -> Unanswered:
        return Unanswered(f"{self.program} gave no usable answer (exit {self.code}): {self.complaint[:500]}")


def run(command: Invocation, timeout: float, environ: Mapping[str, str] | None = None) -> Answer:
    """Runs a command and returns its answer. After the timeout, kills it with its children and raises Unanswered."""
    program = command.argv[0]
    try:
        process = subprocess.Popen(
            command.argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=command.folder,
            env={**(os.environ if environ is None else environ), **command.env},
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise NotInstalled(f"cannot run {program}: {error.strerror}; is this the machine of that site?") from None
    with process:
        try:
            out, err = process.communicate(command.stdin, timeout)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise Unanswered(f"{program} did not answer within {format_duration(timeout)}") from None
            raise
    return Answer(program, process.returncode, out, err)
