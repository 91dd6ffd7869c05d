"""One process under a node agent: it is started through its stub, watched, and its output is sent to the supervisor."""

import dataclasses
import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from hpcdl.cluster.binding import RANK_VARIABLE
from hpcdl.cluster.processes import free_memory
from hpcdl.control.client import ControlClient
from hpcdl.job import rank_stub
from hpcdl.job.binding import Binding
from hpcdl.job.process import STUB, python_hooks, watch_process
from hpcdl.job.stop_signal import StopSignal
from hpcdl.steps.commands import Command, Exit, last_lines, log_tail

MARK = "HPCDL_AGENT"
"""Each agent gives its processes its own value in this variable, so that the next agent finds what is left."""

_LAUNCHER_VARIABLES = re.compile(r"PMIX?_|OMPI_COMM_WORLD_|MPI_LOCAL|HPCDL_RANK_VARIABLE")
_KEPT_BYTES = 16384
_UNCONFIRMED_BYTES = 1 << 20
_DRAIN_TIME = 2.0
_STUB_TIME = 60.0
_TIME_FOR_OTHERS = 10.0
_MEMORY_FOR_STANDBY, _LEAST_MEMORY_BESIDE_STANDBY = 2 << 30, 1 << 29
"""Free memory for each rank of the machine: to start a standby, and to keep it."""


@dataclass
class NodeLaunch:
    """One node's part of a worker group, as the supervisor describes it."""

    name: str
    command: Command
    ranks: range
    size: int
    binding: Binding | None
    """The binding of the group's first rank on this node."""
    env: Mapping[str, str]
    """The node's own variables."""
    as_ranks: bool
    by_launcher: bool
    """Whether the site's launcher starts the stubs. Otherwise the agent does."""
    bundled_mpi: bool
    bind: bool
    standby: bool
    context: Mapping[str, Any]
    """The step's folder, and the variables that it has set and unset."""
    abandoned: bool | str = False
    release: str = ""
    """The line that a standby waits for."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_waiting(self) -> bool:
        return self.standby and not self.release


class AgentProcess:
    """One rank or plain process, as its agent sees it. Implements `process.GroupLeader`."""

    pid: int

    def __init__(self, launch: NodeLaunch, rank: int, supervisor: ControlClient, stop_signal: StopSignal) -> None:
        self._launch, self._rank, self._supervisor, self._stop_signal = launch, rank, supervisor, stop_signal
        first = launch.command.first_rank
        self._number = rank + (first or 0) if launch.size > 1 or first is not None else None
        """The rank as logs and messages name it."""
        self._code: int | None = None
        self._was_told_to_end = self._has_lost_stub = False
        self._output = b""
        self._stdin: int | None = None

    def run(self, report: Callable[[Exit], None]) -> None:
        """Runs the process, and reports its exit.

        The stub stays until the exit is reported, or else its launcher might end the other ranks first.
        """
        with ExitStack() as stack:
            try:
                has_stub = not self._lacks_memory(_MEMORY_FOR_STANDBY) and self._accept_stub(stack)
                exit = self._run(stack) if has_stub else Exit(-signal.SIGTERM, unexplained=True)
            except (EOFError, ConnectionError, TimeoutError):
                exit = Exit(-signal.SIGKILL, unexplained=True)
            except OSError as error:
                exit = Exit(1, tail=f"cannot start {self._launch.command.argv[0]}: {error}")
            if self._was_told_to_end and not exit.code and self._launch.command.stop_code is None:
                exit = dataclasses.replace(exit, code=-signal.SIGTERM)  # so 0 does not say that its work is done
            unexplained = exit.unexplained or (self._has_lost_stub and exit.code == -signal.SIGKILL)
            # The scheduler signals a stub with its process when the job ends, so then no rank is to blame.
            is_blameless = unexplained or exit.timed_out or (self._was_told_to_end and not exit.hung)
            rank = None if is_blameless else self._number
            report(dataclasses.replace(exit, rank=rank, unexplained=unexplained))

    def code(self, seconds: float = 0) -> int | None:
        if self._code is None and _is_readable(self._line.fileno(), seconds):
            try:
                self._code, self._was_told_to_end = rank_stub.receive(self._line)[0]
            except (EOFError, OSError):
                self._code, self._has_lost_stub = -signal.SIGKILL, True
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
        return self._code

    def release(self) -> None:
        """Writes the line that a standby waits for, once the process has started and the line has arrived."""
        with self._launch.lock:
            if self._stdin is None or not self._launch.release:
                return
            descriptor, self._stdin = self._stdin, None
        # The line is far shorter than what a pipe holds.
        with suppress(BrokenPipeError), open(descriptor, "w") as stdin:
            stdin.write(self._launch.release)

    def _accept_stub(self, stack: ExitStack) -> bool:
        address = rank_stub.socket_address(self._launch.name, self._rank)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            if not address.startswith("\0"):
                stack.callback(os.unlink, address)
            listener.listen()
            stub = None
            if not self._launch.by_launcher:
                environ = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLES.match(name)}
                argv = [*STUB, self._launch.name, str(self._rank)]
                stub = subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=environ, start_new_session=True)
                stack.callback(stub.wait)
                stack.callback(stub.kill)
            # The supervisor gives the group up if its launcher takes too long.
            while not (self._launch.abandoned or self._stop_signal.ending.is_set() or (stub and stub.poll())):
                if _is_readable(listener.fileno(), 0.1):
                    self._line = stack.enter_context(listener.accept()[0])
                    if rank_stub.is_same_user(self._line):
                        self._line.settimeout(_STUB_TIME)
                        return True
        return False

    def _run(self, stack: ExitStack) -> Exit:
        launch, command = self._launch, self._launch.command
        order = self._order(*rank_stub.receive(self._line)[0])
        if command.own_log:
            output, reader = os.open(command.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), None
        else:
            source, output = os.pipe()
            reader = threading.Thread(target=self._forward, args=(source,), daemon=True)
            reader.start()
        start = os.fstat(output).st_size
        stdin, self._stdin = os.pipe() if launch.standby else (os.open(os.devnull, os.O_RDONLY), None)
        stack.callback(self._close_stdin)
        try:
            rank_stub.send(self._line, order, (stdin, output))
        finally:
            os.close(stdin)
            os.close(output)
        if isinstance(answer := rank_stub.receive(self._line)[0], str):
            return Exit(127, tail=f"cannot start {command.argv[0]} in {order['folder']}: {answer}")
        self.pid = answer
        self.release()
        if launch.by_launcher:
            self._report("started")
        exit = watch_process(self, command, self._stop_signal, self._give_up, lambda: self._report("frozen"))
        if reader:
            reader.join(_DRAIN_TIME)
        stack.callback(self._dismiss_stub, exit)
        if exit.ok:
            return exit
        return dataclasses.replace(exit, tail=last_lines(self._output) if reader else log_tail(command.log, start))

    def _order(self, inherited: Mapping[bytes, bytes], allowed: Sequence[int]) -> dict[str, Any]:
        """What the stub is to run, given the variables and cores that it was started with."""
        launch, command, cores = self._launch, self._launch.command, None
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in inherited.items()}
        given = {name: value for name, value in given.items() if name not in launch.context["unset"]}
        environ = {**command.defaults, **given, **launch.context["set"], **command.env, **launch.env}
        local_rank = self._rank - launch.ranks.start
        if launch.as_ranks:
            environ |= {"RANK": str(self._rank), "WORLD_SIZE": str(launch.size)}
            environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(len(launch.ranks))}
        if launch.as_ranks or command.stop_code is not None:
            environ |= python_hooks(environ)
        if first := launch.binding:
            binding = dataclasses.replace(first, index=first.index + local_rank)
            neighbours = range(first.index, first.index + len(launch.ranks))
            environ = binding.apply(environ, neighbours if command.gpu_binding == "local_rank" else None)
            if launch.bind and allowed and environ["OMP_NUM_THREADS"] == str(len(binding.cores(allowed))):
                cores = binding.cores(allowed)
        is_under_srun = environ.get(RANK_VARIABLE) == "SLURM_PROCID" and "PMI_FD" in environ
        return {
            "argv": [*command.software, *command.argv],
            "environ": environ,
            "folder": launch.context["folder"],
            "cores": cores,
            "relay_pmi": launch.bundled_mpi and is_under_srun,
        }

    def _give_up(self) -> bool | str:
        if isinstance(why := self._launch.abandoned, str):
            self._print([f"hpcdl: the launch hangs. Python's stacks on {self._launch.env['HPCDL_NODE']}:".encode()])
        return why or self._lacks_memory(_LEAST_MEMORY_BESIDE_STANDBY)

    def _lacks_memory(self, each: int) -> bool:
        binding = self._launch.binding
        return self._launch.is_waiting and free_memory() < each * (binding.count if binding else 1)

    def _dismiss_stub(self, exit: Exit) -> None:
        """Lets the stub exit. A successful rank's stub first waits for the other ranks.

        A launcher kills the other ranks when a stub fails, or leaves after a rank that did not finalize MPI.
        """
        end_by = time.monotonic() + _TIME_FOR_OTHERS * (self._launch.by_launcher and (exit.ok or exit.stopped))
        while not self._launch.abandoned and time.monotonic() < end_by:
            time.sleep(0.01)
        code = 128 - exit.code if exit.code < 0 else exit.code
        with suppress(OSError):
            rank_stub.send(self._line, 0 if exit.stopped or self._launch.is_waiting else code)

    def _close_stdin(self) -> None:
        with self._launch.lock:
            if self._stdin is not None:
                os.close(self._stdin)
            self._stdin = None

    def _report(self, kind: str) -> None:
        self._supervisor.send(kind, launch=self._launch.name, rank=self._rank)

    def _forward(self, source: int) -> None:
        unfinished, unconfirmed = b"", 0
        with open(source, "rb", buffering=0) as pipe:
            while chunk := pipe.read(65536):
                self._output = (self._output + chunk)[-_KEPT_BYTES:]
                lines = (unfinished + chunk).splitlines(keepends=True)
                is_whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) >= _KEPT_BYTES
                unfinished = b"" if is_whole else lines.pop()
                self._print(lines)
                if (unconfirmed := unconfirmed + len(chunk)) > _UNCONFIRMED_BYTES:
                    unconfirmed = 0
                    self._supervisor.flush()
        self._print([unfinished] if unfinished else [])

    def _print(self, lines: list[bytes]) -> None:
        if lines:
            label = b"" if self._number is None else b"[%d] " % self._number
            text = b"".join(label + line.rstrip(b"\r\n") + b"\n" for line in lines)
            self._supervisor.send("output", log=self._launch.command.log, text=text.decode("latin-1"))


def _is_readable(descriptor: int, seconds: float) -> bool:
    waiter = select.poll()
    waiter.register(descriptor, select.POLLIN)
    return bool(waiter.poll(seconds * 1000))
