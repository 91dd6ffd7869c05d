"""The supervisor's side of the node agents: it starts them, keeps in touch with them, and notices when one is lost."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from hpcdl.control.messages import Body, encode
from hpcdl.control.server import LOOPBACK, ControlServer
from hpcdl.job.log_writer import LogWriter
from hpcdl.job.node_agent import NodeAgent
from hpcdl.job.stop_signal import StopSignal
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Exit, GiveUp
from hpcdl.store.address import own_address
from hpcdl.train.watchdog import Clock, Silence

log = logging.getLogger(__name__)

_LONGEST_SILENCE = 60.0
_SILENCE_WHEN_AWAITED = 10.0
_PINGS_PER_SECOND = 2000
_STARTING_TIME, _EXIT_TIME = 30.0, 5.0

LaunchAgents = Callable[[Sequence[str], Body, GiveUp], Exit]
"""Starts an agent with these settings on each of the nodes, and returns when all have ended."""


class AgentListener(Protocol):
    """A worker group, as it receives the agents' messages about its processes."""

    def on_message(self, kind: str, rank: int, exit: Exit | None) -> None: ...

    def on_agent_lost(self, node: str, silent: bool) -> None: ...


@dataclass
class _Agent:
    node: str
    peer: bytes
    heard: float
    limit: float
    """The seconds of silence after which the agent counts as lost."""
    context: bytes = b""
    groups: set[str] = field(default_factory=set)


class Agents:
    def __init__(
        self,
        site: Site,
        folder: Path,
        nodes: Sequence[str],
        is_here: Callable[[str], bool],
        stop_signal: StopSignal,
        launch: LaunchAgents,
    ) -> None:
        self._site, self._stop_signal, self._launch = site, stop_signal, launch
        self._own = next(filter(is_here, nodes), None)
        """The node whose agent is a thread of this process."""
        self.watchdog: Sequence[str] = ()
        """The command that one other node's agent runs while it hears nothing from the supervisor."""
        self.logs = LogWriter()
        self._clock = Clock()
        self._by_node: dict[str, _Agent] = {}
        self._by_peer: dict[bytes, _Agent] = {}
        self._groups: dict[str, AgentListener] = {}
        self._tried: set[str] = set()
        """Nodes that have an agent, or on which one has failed to start or has fallen silent."""
        self._marks: dict[str, str] = {}
        """The value of `agent_process.MARK` of each node's latest agent."""
        self._threads: list[threading.Thread] = []
        self._lock, self._starting = threading.RLock(), threading.Lock()
        self._limit = min(site.heartbeat_timeout, _LONGEST_SILENCE)
        self._next_ping, self._told, self._end_by = 0.0, b"", float("inf")
        if all(map(is_here, nodes)):
            listen_on = host = LOOPBACK
        elif site.address_interface:
            listen_on = host = own_address(site.address_interface)
        else:
            listen_on, host = "*", socket.gethostname()
        self.server = ControlServer(folder / f"control-{os.getpid()}.json", listen_on, host)
        self.server.handlers |= dict.fromkeys(("started", "frozen", "exit", "pong"), self._on_message)
        self.server.handlers |= {"hello": self._hello, "output": self._output, "flush": self._confirm}
        self.server.on_tick, self.server.on_unreachable = self._tick, self._unreachable

    @property
    def any_connected(self) -> bool:
        """Whether an agent of another node has ever connected."""
        return len(self._marks) > (self._own in self._marks)

    def absent(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node not in self._by_node]

    def ensure(self, nodes: Collection[str], also: Collection[str] = ()) -> Exit | None:
        """Starts the agents that `nodes` lack, and returns how that failed, if it did.

        The same launch serves those of `also` that lack one, unless they are in doubt.
        """
        with self._starting:
            if not (missing := self.absent(nodes)):
                return None
            wanted = list(dict.fromkeys([*(node for node in also if node not in self._tried), *missing]))
            self._tried.update(wanted)
            launched: Future[Exit] = Future()
            if self._own in wanted:
                self._begin(self._serve_here)
            if others := [node for node in wanted if node != self._own]:
                self._begin(partial(self._run_launcher, others, launched))
            failure = self._await(wanted, launched)
            return failure if self.absent(missing) else None

    def start(self, node: str, name: str, group: AgentListener, context: bytes, order: bytes) -> bool:
        """Sends a group's start order to a node's agent. Returns False if the node has none."""
        with self._lock:
            if not (agent := self._by_node.get(node)):
                return False
            self._groups[name] = group
            agent.groups.add(name)
            if agent.context != context:
                agent.context = context
                self.server.send(agent.peer, context)
            self.server.send(agent.peer, order)
        return True

    def send(self, nodes: Iterable[str], message: bytes, *, awaited: bool = False) -> None:
        """Sends a message to these nodes' agents. If an answer is `awaited`, a silent agent counts as lost sooner."""
        with self._lock:
            for agent in filter(None, map(self._by_node.get, nodes)):
                self.server.send(agent.peer, message)
                if awaited:
                    agent.limit = min(agent.limit, _SILENCE_WHEN_AWAITED + self._period)

    def forget(self, name: str, nodes: Iterable[str]) -> None:
        with self._lock:
            self._groups.pop(name, None)
            for agent in filter(None, map(self._by_node.get, nodes)):
                agent.groups.discard(name)

    def close(self) -> None:
        with self._lock:
            self._end_by = time.monotonic() + _EXIT_TIME + len(self._by_node) / _PINGS_PER_SECOND
            self.send(list(self._by_node), encode("quit"))
        for thread in self._threads:
            thread.join(max(0.0, self._end_by + 2 * _EXIT_TIME - time.monotonic()))
        self.server.close()
        self.logs.close()

    @property
    def _period(self) -> float:
        return max(1.0, len(self._by_node) / _PINGS_PER_SECOND)

    def _begin(self, work: Callable[[], object]) -> None:
        self._threads.append(threading.Thread(target=work, daemon=True))
        self._threads[-1].start()

    def _serve_here(self) -> None:
        assert self._own
        agent = NodeAgent(Path(self.server.root.contact), self._own)
        agent.serve(self._site.command_timeout)

    def _run_launcher(self, nodes: list[str], launched: Future[Exit]) -> None:
        replaced = {node: self._marks[node] for node in nodes if node in self._marks}
        order = {"nodes": nodes, "replaced": replaced, "contact": self.server.root.contact}
        limits = {
            "first_answer": self._site.command_timeout,
            "silence": self._limit,
            "patience": self._site.heartbeat_timeout,
        }
        try:
            launched.set_result(
                self._launch(
                    nodes, {**order, **limits, "watchdog": self.watchdog}, lambda: time.monotonic() > self._end_by
                )
            )
        except Exception as error:
            launched.set_exception(error)

    def _await(self, missing: list[str], launched: Future[Exit]) -> Exit | None:
        """Waits for agents to connect. In a large job they come one by one, so the wait goes on as long as some do."""
        silence = Silence()
        while missing := self.absent(missing):
            patience = self._site.command_timeout + _STARTING_TIME if self.any_connected else self._site.start_timeout
            if launched.done() and self._own not in missing:
                return launched.result()
            if silence.look(len(missing)) > patience or self._stop_signal.ending.is_set():
                return Exit(1, tail=f"no agent started on {', '.join(missing[:10])} within {patience:.0f} s")
            time.sleep(0.005 + len(missing) / 1e5)
        return None

    def _hello(self, peer: bytes, body: Body) -> None:
        with self._lock:
            if body["node"] in self._by_node or self._end_by < float("inf"):
                self.server.send(peer, encode("quit"))
                return
            agent = _Agent(body["node"], peer, self._clock.now(), self._limit)
            self._by_node[agent.node] = self._by_peer[peer] = agent
            self._marks[agent.node] = body["mark"]
            self.server.send(peer, encode("welcome"))
            if self._told:
                self.server.send(peer, self._told)

    def _on_message(self, peer: bytes, body: Body) -> None:
        if not (agent := self._by_peer.get(peer)):
            return
        agent.heard, agent.limit = self._clock.now(), self._limit
        if group := self._groups.get(body.get("launch", "")):
            exit = Exit(**body["exit"] | {"lost": ()}) if "exit" in body else None
            group.on_message(body["kind"], body["rank"], exit)

    def _output(self, peer: bytes, body: Body) -> None:
        self.logs.add(body["log"], body["text"].encode("latin-1"))

    def _confirm(self, peer: bytes, body: Body) -> None:
        """Answers an agent's flush once the logs have caught up, so that no rank prints faster than they grow."""
        self.logs.when_not_behind(lambda: self.server.send(peer, encode("flushed", number=body["number"])))

    def _tick(self) -> None:
        stop = self._stop_signal
        if stop.warned and self._told != (news := encode("stop", ending=stop.ending.is_set())):
            with self._lock:
                self._told = news
                self.send(list(self._by_node), news)
            (self.server.root / "stop").put(True)
            log.info("the job is about to end, and its nodes have been told")
        if (now := self._clock.now()) < self._next_ping:
            return
        self._next_ping, ping = now + self._period, encode("ping")
        others = [agent for agent in self._by_node.values() if agent.node != self._own]
        for agent in others:
            if now - agent.heard > agent.limit + self._period:
                self._drop(agent, silent=True)
            else:
                self.server.send(agent.peer, encode("ping", watchdog=self.watchdog) if agent is others[-1] else ping)

    def _unreachable(self, peer: bytes) -> None:
        if agent := self._by_peer.get(peer):
            self._drop(agent, silent=False)

    def _drop(self, agent: _Agent, *, silent: bool) -> None:
        with self._lock:
            del self._by_node[agent.node], self._by_peer[agent.peer]
            if not silent:
                self._tried.discard(agent.node)
            groups = [self._groups[name] for name in agent.groups if name in self._groups]
        if silent:
            self.server.send(agent.peer, encode("quit"))  # should it ever wake
        for group in groups:
            group.on_agent_lost(agent.node, silent)
