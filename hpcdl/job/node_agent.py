"""The one process on each node that starts, signals and watches the job's processes there, for the supervisor."""

import dataclasses
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpcdl.cluster.binding import launcher_rank
from hpcdl.cluster.processes import kill_marked
from hpcdl.control.client import ControlClient
from hpcdl.control.messages import UNREACHABLE, Body
from hpcdl.errors import HpcdlError
from hpcdl.job.agent_process import MARK, AgentProcess, NodeLaunch
from hpcdl.job.binding import Binding
from hpcdl.job.stop_signal import StopSignal
from hpcdl.steps.commands import Command, Exit
from hpcdl.store.atomic import read_record
from hpcdl.train.watchdog import Silence

_SUSPICIOUS_SILENCE = 10.0
_SIGNAL_LAG = 2.0
_ENDING_TIME = 10.0


class NodeAgent:
    def __init__(self, contact: Path, node: str, watchdog: Sequence[str] = ()) -> None:
        self._node, self._mark = node, os.urandom(8).hex()
        self.terminated_at = math.inf
        self.stop_signal = StopSignal()
        self._context: Body = {}
        self._launches: dict[str, tuple[NodeLaunch, dict[int, AgentProcess]]] = {}
        self._lock = threading.Lock()
        self._heard = 0
        self._watchdog = watchdog
        """The command that ends the job if its supervisor is lost. Only one agent of a job has it."""
        self._dismissed = threading.Event()
        self._handlers = {
            "welcome": lambda _: None,
            "ping": self._ping,
            "context": self._take_context,
            "start": self._start,
            "release": self._release,
            "abandon": self._abandon,
            "stop": self._stop,
            "quit": lambda _: self._dismissed.set(),
        }
        self._supervisor = ControlClient(contact, self._receive)

    def serve(self, first_answer: float, longest_silence: float = math.inf, patience: float = math.inf) -> None:
        """Serves the supervisor until dismissed or terminated, or until that is gone or silent for `patience` seconds.

        After `longest_silence` it ends its processes, since by then the supervisor may be starting them elsewhere.
        """
        self._supervisor.send("hello", node=self._node, mark=self._mark)
        silence, watchdog = Silence(), None
        try:
            while not self._dismissed.wait(0.25):
                seconds = silence.look(self._heard)
                if not self._heard and seconds > first_answer:
                    address = self._supervisor.address
                    raise HpcdlError(f"{self._node} cannot reach the job's supervisor at {address}; {UNREACHABLE}")
                is_gone = self._supervisor.is_cut_off or seconds > patience
                if self._watchdog and not watchdog and (is_gone or seconds > _SUSPICIOUS_SILENCE):
                    watchdog = subprocess.Popen(self._watchdog, stdin=subprocess.DEVNULL)
                elif watchdog and not seconds:
                    watchdog.kill()
                    watchdog.wait()
                    watchdog = None
                if seconds > longest_silence:
                    self._end_all()
                # If SIGTERM came because the job ends, the supervisor says so, and commands have their time to save.
                is_saving = self.stop_signal.ending.is_set() and self._launches
                if is_gone or (time.monotonic() > self.terminated_at + _SIGNAL_LAG and not is_saving):
                    break
            self._end_all()
            if watchdog and not self._dismissed.is_set() and self.terminated_at == math.inf:
                watchdog.wait()  # it ends the job
        finally:
            if watchdog:
                watchdog.kill()
            self._supervisor.close()

    def _receive(self, body: Body) -> None:
        self._heard += 1
        self._handlers[body.pop("kind")](body)

    def _ping(self, body: Body) -> None:
        self._watchdog = body.get("watchdog", [])
        self._supervisor.send("pong")

    def _take_context(self, body: Body) -> None:
        self._context = body
        for kind, soft in body["limits"]:
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))

    def _start(self, body: Body) -> None:
        body |= {
            "command": Command(**body["command"]),
            "ranks": range(*body["ranks"]),
            "binding": body["binding"] and Binding(**body["binding"]),
            "env": {**body["env"], MARK: self._mark},
        }
        launch = NodeLaunch(**body, context=self._context)
        processes = {rank: AgentProcess(launch, rank, self._supervisor, self.stop_signal) for rank in launch.ranks}
        with self._lock:
            self._launches[launch.name] = launch, dict(processes)
        for rank, process in processes.items():
            try:
                threading.Thread(target=self._run, args=(launch.name, rank, process), daemon=True).start()
            except RuntimeError as error:  # the node allows no more threads
                self._fail(launch.name, rank, error)
                self._forget(launch.name, rank)

    def _run(self, name: str, rank: int, process: AgentProcess) -> None:
        try:
            process.run(lambda exit: self._report(name, rank, exit))
        except Exception as error:
            self._fail(name, rank, error)
        self._forget(name, rank)

    def _fail(self, name: str, rank: int, error: Exception) -> None:
        self._report(name, rank, Exit(1, tail=f"the agent on {self._node} failed: {error!r}", unexplained=True))

    def _forget(self, name: str, rank: int) -> None:
        with self._lock:
            processes = self._launches[name][1]
            del processes[rank]
            if not processes:
                del self._launches[name]

    def _report(self, name: str, rank: int, exit: Exit) -> None:
        self._supervisor.send("exit", launch=name, rank=rank, exit=vars(dataclasses.replace(exit, node=self._node)))

    def _release(self, body: Body) -> None:
        with self._lock:
            if body["launch"] in self._launches:
                launch, processes = self._launches[body["launch"]]
                launch.release = body["line"]
                for process in processes.values():
                    process.release()

    def _abandon(self, body: Body) -> None:
        if entry := self._launches.get(body["launch"]):
            entry[0].abandoned = entry[0].abandoned or body["why"]

    def _stop(self, body: Body) -> None:
        self.stop_signal.warn()
        if body["ending"]:
            self.stop_signal.ending.set()

    def _end_all(self) -> None:
        with self._lock:
            for launch, _ in self._launches.values():
                launch.abandoned = True
        for _ in range(int(_ENDING_TIME / 0.02)):
            if not self._launches:
                return
            time.sleep(0.02)


def main(folder: str) -> None:
    """Runs this node's agent. `folder` belongs to the launch that has started the agents."""
    order, rank = read_record(Path(folder, "agents.json")), launcher_rank(os.environ)
    try:
        if order is None or rank is None:
            cause = "the launcher gave it no rank" if order else f"it cannot see {folder}, which all nodes must share"
            raise HpcdlError(f"the agent on {os.uname().nodename} cannot start: {cause}")
        node = order["nodes"][rank]
        if node in order["replaced"]:
            kill_marked(MARK, order["replaced"][node])
        os.environ["HPCDL_NODE"] = node
        agent = NodeAgent(Path(order["contact"]), node, order["watchdog"] if rank == 0 else ())
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(agent, "terminated_at", time.monotonic()))
        agent.serve(order["first_answer"], order["silence"], order["patience"])
    except HpcdlError as error:
        sys.exit(f"hpcdl: {error}")
