"""The processes of one command: a training, an asynchronous group, a trial, an item, a server or a helper."""

import json
import secrets
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hpcdl.control.messages import encode
from hpcdl.job.slots import Slot
from hpcdl.steps.commands import FROZEN, Command, Exit, GiveUp
from hpcdl.train.task import EXIT_LOST_PEER
from hpcdl.train.watchdog import Silence

if TYPE_CHECKING:
    from hpcdl.job.launcher import Launcher

ENDING_TIME = 60.0
"""The seconds that an abandoned group gets to end."""
_TICK = 0.2
_LAUNCHER_PATIENCE = 10.0


@dataclass(frozen=True)
class WorkerSpec:
    command: Command
    slot: Slot
    as_ranks: bool
    """Whether the processes form one world, so that the first that fails ends the others."""
    launcher_name: str | None = None
    """The step's own launcher."""
    standby: bool = False
    """Whether the processes wait for `release`. A failure of theirs until then is not looked into."""


def _explains(exit: Exit, first: Exit) -> bool:
    """Whether the `first` failure only shows that another process had gone, and `exit` is that process's own."""
    if first.code == EXIT_LOST_PEER:
        return not exit.unexplained and exit.code not in (EXIT_LOST_PEER, -signal.SIGTERM)
    return first.unexplained and not (exit.unexplained or exit.was_killed)


class WorkerGroup:
    """The running processes of one command. Implements `steps.job.RunningCommand`.

    A single plain process on the supervisor's node is its child. All others belong to their node's agent, which starts
    them itself unless they need MPI. Those the site's launcher starts, but the agents still say how they ended.
    """

    def __init__(self, launcher: "Launcher", spec: WorkerSpec) -> None:
        self._launcher, self.spec, self.name = launcher, spec, secrets.token_hex(8)
        self.future: Future[Exit] = Future()
        self.nodes = [node for node, _, _ in spec.slot.bindings]
        self._node_of_rank = [node for node, processes, _ in spec.slot.bindings for _ in range(processes)]
        self._ranks_on: dict[str, list[int]] = {node: [] for node in self.nodes}
        for rank, node in enumerate(self._node_of_rank):
            self._ranks_on[node].append(rank)
        self._lock = threading.RLock()
        self._running = set(range(len(self._node_of_rank)))
        self._unstarted = set(self._running)
        self._all_ended = threading.Event()
        self._abandoned: bool | str = False
        self._end_by = float("inf")
        self._failure: Exit | None = None
        self._frozen: int | None = None
        self._ended_well = Exit(0)
        self._suspects: dict[str, bool] = {}
        """The nodes whose agent was lost, each with whether it fell silent instead of disconnecting."""
        self._is_sent = self._has_thread = False
        is_here = len(self._running) == 1 and not spec.as_ranks and launcher.is_here(self.nodes[0])
        self._by_launcher = spec.as_ranks and launcher.needs_launcher(spec)
        if is_here:
            self._in_thread(lambda: launcher.run_here(spec.command, spec.slot, self._is_given_up))
        elif self._by_launcher or launcher.agents.absent(self.nodes):
            self._in_thread(self._run)
        else:
            self._send()  # a million items must not need a thread each

    def exit(self, patience: float = 0) -> Exit | None:
        if patience:
            wait([self.future], patience)
        if self.future.done():
            return self.future.result()
        if time.monotonic() > self._end_by:
            self._end_by = float("inf")
            for node in {self._node_of_rank[rank] for rank in list(self._running)} if self._is_sent else ():
                self.on_agent_lost(node, silent=True)
        return None

    def finish(self, give_up: GiveUp) -> Exit:
        """Waits for the group to end, and polls `give_up` a few times a second."""
        try:
            while not (exit := self.exit(_TICK)):
                if why := give_up():
                    self.abandon("" if why is True else why)
        finally:
            self.abandon()
            wait([self.future], ENDING_TIME)
        return exit

    def abandon(self, hung: str = "") -> None:
        with self._lock:
            if not (self._abandoned or self.future.done()):
                self._abandoned = hung or True
                self._end(self._abandoned)

    def release(self, command: Command) -> bool:
        """Lets a standby go on as this command. Returns False if some of its processes are not running."""
        with self._lock:
            if not self._is_sent or len(self._running) < len(self._node_of_rank) or self._failure:
                return False
            line = json.dumps({"argv": command.argv, "env": command.env}) + "\n"
            self.spec = replace(self.spec, standby=False)
            self._launcher.agents.send(self.nodes, encode("release", launch=self.name, line=line))
        return True

    def on_message(self, kind: str, rank: int, exit: Exit | None) -> None:
        with self._lock:
            if kind == "started":
                self._unstarted.discard(rank)
            if kind == "frozen" and not (self._failure or self._abandoned) and self._frozen is None:
                self._frozen = rank
                if self.spec.as_ranks:
                    self._end(FROZEN)
            if exit and rank in self._running:
                self._note(rank, exit)

    def on_agent_lost(self, node: str, silent: bool) -> None:
        """Counts the group's processes on a node as failed, as they end with their agent."""
        with self._lock:
            how = f"ran on {node}, whose agent stopped answering" if silent else ""
            tail = "" if silent else f"the agent on {node} was lost"
            exit = Exit(-signal.SIGKILL, node=node, tail=tail, hung=how, unexplained=True)
            for rank in self._running.intersection(self._ranks_on[node]):
                self._suspects[node] = silent
                self._note(rank, exit)

    def _is_given_up(self) -> bool | str:
        # When the job is ending, commands have their time to save.
        return not self._launcher.stop_signal.ending.is_set() and self._abandoned

    def _in_thread(self, work: Callable[[], Exit]) -> None:
        def settle() -> None:
            try:
                self.future.set_result(self._launcher.without_secrets(work()))
            except Exception as error:
                self._end(True)
                self.future.set_exception(error)

        self._has_thread = True
        threading.Thread(target=settle, daemon=True).start()

    def _run(self) -> Exit:
        if failure := self._launcher.start_agents(self.nodes):
            lost = tuple(node for node in self.nodes if node in self._launcher.health.lost)
            return replace(failure, code=failure.code or 1, unexplained=True, lost=lost)
        start = self._launcher.command_of_launcher(self.spec, self.name) if self._by_launcher else None
        self._send()
        launched: Future[Exit] = Future()
        if start:
            self._launcher.in_background(lambda: self._launch(start, launched))
        while not self._all_ended.wait(1):
            self.exit()
        # What the launcher prints is the only clue to an unexplained failure. Other failures need not wait for it.
        if start and not (self._failure and not self._failure.unexplained and self.spec.command.stop_code):
            wait([launched], 2 * _LAUNCHER_PATIENCE)
        if launched.done() and self._failure and self._failure.unexplained and not self._suspects:
            outer = launched.result()
            self._failure = replace(self._failure, code=outer.code or self._failure.code, tail=outer.tail)
        return self._conclude()

    def _launch(self, start: Callable[[Callable[[], bool]], Exit], launched: Future[Exit]) -> None:
        silence, idle = Silence(), Silence()

        def is_stuck() -> bool:
            if self._all_ended.is_set():
                is_hopeless = bool(self._suspects or self._unstarted)
                return is_hopeless or idle.look(None) > _LAUNCHER_PATIENCE
            return bool(self._unstarted) and silence.look(len(self._unstarted)) > self._launcher.site.start_timeout

        try:
            exit = start(is_stuck)
        except Exception as error:
            exit = Exit(1, tail=str(error))
        launched.set_result(exit)
        # The agents' reports may be a moment behind it, but no more. The ranks of a killed srun would live on.
        if not self._all_ended.wait(0.5 if exit.code else _LAUNCHER_PATIENCE):
            with self._lock:
                self._fail(Exit(exit.code or -signal.SIGKILL, unexplained=True))

    def _send(self) -> None:
        launcher, spec, first, absent = self._launcher, self.spec, 0, []
        context, command = launcher.context_message(), vars(spec.command)
        shared = {"name": self.name, "command": command, "size": len(self._node_of_rank), "as_ranks": spec.as_ranks}
        shared |= {"by_launcher": self._by_launcher, "bundled_mpi": launcher.site.mpi == "bundled"}
        shared |= {"bind": spec.as_ranks and launcher.binds_cores, "standby": spec.standby}
        with self._lock:
            for node, processes, binding in spec.slot.bindings:
                own = {"ranks": [first, first + processes], "binding": binding and vars(binding)}
                order = encode("start", **shared, **own, env=launcher.node_environment(node))
                if not launcher.agents.start(node, self.name, self, context, order):
                    absent.append(node)
                first += processes
            self._is_sent = True
            if self._abandoned:
                self._end(self._abandoned)
            for node in absent:
                self.on_agent_lost(node, silent=False)

    def _end(self, why: bool | str) -> None:
        self._end_by = min(self._end_by, time.monotonic() + ENDING_TIME)
        saves = self.spec.command.saves_when_warned and not self.spec.standby
        if self._is_sent and not (saves and self._launcher.stop_signal.ending.is_set()):
            nodes = {self._node_of_rank[rank] for rank in list(self._running)}
            self._launcher.agents.send(nodes, encode("abandon", launch=self.name, why=why), awaited=True)

    def _note(self, rank: int, exit: Exit) -> None:
        self._running.remove(rank)
        if exit.ok or (exit.stopped and not exit.hung):
            kept = self._ended_well
            self._ended_well = exit if exit.stopped > kept.stopped else replace(kept, remark=kept.remark or exit.remark)
        elif self._frozen in (None, rank) or self._node_of_rank[self._frozen] in self._suspects:
            self._fail(exit)
        if not self._running:
            self._all_ended.set()
            if self._by_launcher:  # the stubs of ranks that ended well have waited for this
                self._launcher.agents.send(self.nodes, encode("abandon", launch=self.name, why=True))
            if self._has_thread:
                return
            if self._failure or not self.spec.command.own_log:
                self._in_thread(self._conclude)  # asking after nodes and writing logs take too long for this thread
            else:
                self._launcher.agents.forget(self.name, self.nodes)
                self.future.set_result(self._ended_well)

    def _fail(self, exit: Exit) -> None:
        """Notes a failure. The first is the cause, unless a later one explains it or an agent turns out to be lost."""
        if not self._failure:
            self._failure = exit
            if self.spec.as_ranks and not self._abandoned:
                self._end(True)
        elif self._failure.node not in self._suspects and (
            exit.node in self._suspects or _explains(exit, self._failure)
        ):
            self._failure = exit

    def _conclude(self) -> Exit:
        launcher, exit = self._launcher, self._failure or self._ended_well
        launcher.agents.forget(self.name, self.nodes)
        launcher.agents.logs.flush()
        if self._ended_well.stopped and exit.unexplained and not (self._suspects or self._abandoned):
            return self._ended_well  # the launcher did not wait for the other ranks to stop as well
        if not self._failure or self.spec.standby or self._abandoned is True:
            return exit
        if isinstance(self._abandoned, str):
            exit = Exit(-signal.SIGTERM, hung=self._abandoned, unexplained=True)
        if self._suspects:
            launcher.replace_agents(self._suspects, [node for node, silent in self._suspects.items() if silent])
        elif exit.unexplained:
            launcher.lost_among(self.nodes)
        return replace(exit, lost=tuple(node for node in self.nodes if node in launcher.health.lost))
