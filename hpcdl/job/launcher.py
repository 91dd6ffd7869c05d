"""Starts commands on the nodes of a job."""

import dataclasses
import itertools
import os
import resource
import socket
import sys
import threading
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdl.cluster.binding import RANK_VARIABLE
from hpcdl.cluster.launchers import Launch, fork, launch_command
from hpcdl.cluster.mpi import mpi_environment, own_ranks_environment
from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.table import provider_for
from hpcdl.control.messages import UNREACHABLE, encode
from hpcdl.errors import HpcdlError
from hpcdl.job.binding import usable_cores
from hpcdl.job.enter_software import OWN_VARIABLES
from hpcdl.job.node_health import NodeHealth
from hpcdl.job.process import STUB, python_hooks, run_process
from hpcdl.job.slots import JobResources, Slot, find_resources
from hpcdl.job.stop_signal import StopSignal
from hpcdl.job.worker_group import ENDING_TIME, WorkerGroup, WorkerSpec
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Command, Exit, GiveUp
from hpcdl.store.atomic import write_record
from hpcdl.store.secrets import Secrets

if TYPE_CHECKING:
    from hpcdl.job.agents import Agents

INHERITED_LIMITS = (resource.RLIMIT_STACK, resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK)
# The step's `setup` may have changed what Python finds, so an agent is given this process's path.
_AGENT = "import sys; sys.path[:] = sys.argv[2:]; from hpcdl.job.node_agent import main; main(sys.argv[1])"


@dataclasses.dataclass(frozen=True)
class ProcessContext:
    """The folder and the environment in which commands start."""

    folder: str
    environ: Mapping[str, str]


class Launcher:
    """Starts worker groups on a job's nodes. It owns the agents, and knows each node's data, software and health."""

    def __init__(
        self,
        site: Site,
        allocation: Allocation,
        scratch: Path,
        stop_signal: StopSignal,
        resources: JobResources | None = None,
    ) -> None:
        self.site, self.job, self.scratch, self.stop_signal = site, allocation.job, scratch, stop_signal
        self.resources = resources or find_resources(site, allocation)
        self._inherited = dict(os.environ)
        self.process_context = ProcessContext(os.getcwd(), self._inherited)
        self.data: dict[str, str] = {}
        """Where each node finds the step's data."""
        self.data_is_shared_out = False
        """Whether each node has only its own part of the data."""
        self.leftovers: list[str] = []
        """Folders to remove from every node at the end."""
        self.software: Sequence[str] = ()
        """The words that start a command in the step's software."""
        self.software_stub: Sequence[str] = STUB
        """What the site's launcher starts for each rank of a command in the step's software."""
        self.secrets = Secrets()
        self._allocated = allocation.nodes
        self.health = NodeHealth(self._listed_nodes, self._answering_nodes)
        self._launches = itertools.count(1)
        self._host = socket.gethostname().partition(".")[0]
        self._agents: Agents | None = None
        self._lock, self._replacing = threading.Lock(), threading.Lock()
        self._background: set[threading.Thread] = set()
        self._context_message: tuple[ProcessContext | None, bytes] = None, b""

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the agents, and whatever still runs under them."""
        if self._agents:
            self._agents.close()
        for thread in list(self._background):
            thread.join(ENDING_TIME)

    @property
    def agents(self) -> "Agents":
        with self._lock:
            if not self._agents:
                from hpcdl.job.agents import Agents  # a plain command on one node does without ZeroMQ

                self.allow_open_files()
                self._agents = Agents(
                    self.site, self.scratch, self._allocated, self.is_here, self.stop_signal, self._launch_agents
                )
            return self._agents

    def is_here(self, node: str) -> bool:
        return self.site.is_local or node.partition(".")[0] == self._host

    def in_software(self, command: Command) -> Command:
        """The command, set to run in the step's software. Helpers such as staging stay in hpcdl's environment."""
        if not self.software:
            return command
        env = {**command.env, OWN_VARIABLES: " ".join(command.env)}
        return dataclasses.replace(command, env=env, software=self.software)

    def without_secrets(self, exit: Exit) -> Exit:
        return dataclasses.replace(exit, tail=self.secrets.hide(exit.tail))

    def node_environment(self, node: str) -> dict[str, str]:
        return {"HPCDL_NODE": node, **({"HPCDL_DATA": self.data[node]} if node in self.data else {})}

    def added_by_step(self) -> dict[str, str]:
        return dict(self.process_context.environ.items() - self._inherited.items())

    def one_per_node(self) -> Slot:
        return Slot(0, [(node, 1, None) for node in self.resources.nodes])

    def start(self, spec: WorkerSpec) -> WorkerGroup:
        return WorkerGroup(self, dataclasses.replace(spec, command=self.with_rendezvous(spec)))

    def run_plain(self, command: Command, slot: Slot, give_up: GiveUp = bool) -> Exit:
        """Runs a command without MPI, once for each process of the slot."""
        return self.start(WorkerSpec(command, slot, False)).finish(give_up)

    def run_ranks(self, command: Command, slot: Slot, launcher_name: str | None = None, give_up: GiveUp = bool) -> Exit:
        return self.start(WorkerSpec(command, slot, True, launcher_name)).finish(give_up)

    def with_rendezvous(self, spec: WorkerSpec) -> Command:
        """The command, with the variables by which ranks find each other and their MPI."""
        command, first = spec.command, spec.slot.bindings[0][0]
        if not spec.as_ranks:
            return command
        added = self.added_by_step()
        rendezvous = {
            "MASTER_ADDR": "127.0.0.1" if self.site.is_local else first,
            "MASTER_PORT": str(self._port(spec.slot)),
        }
        env = {name: added.get(name, value) for name, value in rendezvous.items()}
        env |= mpi_environment(self.site, self.process_context.environ)
        if sys.executable in command.argv:
            env |= {name: value for name, value in own_ranks_environment(self.site).items() if name not in added}
        return dataclasses.replace(command, env=env | dict(command.env))

    def lost_among(self, nodes: Sequence[str]) -> tuple[str, ...]:
        """Checks these nodes' health, and returns those that are gone."""
        others = [node for node in dict.fromkeys(nodes) if not self.is_here(node)]
        if not others or self.stop_signal.ending.is_set():
            return ()
        excluded = {*others, *self.health.lost}
        witnesses = sorted((node for node in self._allocated if node not in excluded), key=self.is_here)
        return self.health.missing(others, witnesses[-1] if witnesses else None)

    def start_agents(self, nodes: Collection[str]) -> Exit | None:
        """Starts an agent on each of the nodes that lacks one, and returns how that failed, if it did.

        A node is lost if the launcher works there, but twice no agent comes, while those of other nodes have.
        """
        if not self.health.lost.isdisjoint(nodes):
            return Exit(1)
        if not self.agents.absent(nodes) or not (failure := self._try_agents(nodes)):
            return None
        if not self.agents.any_connected and UNREACHABLE in failure.tail:
            raise HpcdlError(next(line for line in failure.tail.splitlines() if UNREACHABLE in line))
        if self.lost_among(self.agents.absent(nodes)) or not self.agents.any_connected:
            return failure
        if (again := self._try_agents(nodes)) and not self.stop_signal.ending.is_set():
            others = [node for node in self.agents.absent(nodes) if not self.is_here(node)]
            self.health.lost |= self._answering_nodes(others) if others else set()
        return again

    def replace_agents(self, nodes: Collection[str], silent: Collection[str]) -> None:
        """Starts new agents, which kill what the lost ones left. `silent` nodes may be gone, and are checked first."""
        with self._replacing:
            self.lost_among([node for node in self.agents.absent(silent) if node not in self.health.lost])
            self.start_agents([node for node in nodes if node not in self.health.lost])

    def allow_open_files(self) -> None:
        """Raises the limit of open files, as the supervisor has a connection for each agent and group leader."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 4 * len(self._allocated) + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))

    def _try_agents(self, nodes: Collection[str]) -> Exit | None:
        return self.agents.ensure(nodes, [node for node in self.resources.nodes if node not in self.health.lost])

    # These serve a WorkerGroup.

    @property
    def binds_cores(self) -> bool:
        """Whether ranks are pinned to cores, which they are not on a machine that other jobs use as well."""
        return self.resources.cores == len(usable_cores()) if self.site.is_local else self.site.exclusive

    def needs_launcher(self, spec: WorkerSpec) -> bool:
        (node, processes, _), *others = spec.slot.bindings
        # The agent of this node was not started by the launcher, so it lacks whatever the site's arguments give.
        is_special = spec.launcher_name or (self.site.launcher_args and self.is_here(node))
        return bool(others or processes > 1 or is_special or not spec.command.alone_without_mpi)

    def context_message(self) -> bytes:
        """The message that tells agents what `setup` has changed.

        Not every launcher passes the environment on, and the agents may have started before `setup` ran.
        """
        context, message = self._context_message
        if context is not self.process_context:
            context = self.process_context
            unset = sorted(self._inherited.keys() - context.environ.keys())
            limits = [(kind, resource.getrlimit(kind)[0]) for kind in INHERITED_LIMITS]
            message = encode("context", folder=context.folder, set=self.added_by_step(), unset=unset, limits=limits)
            self._context_message = context, message
        return message

    def run_here(self, command: Command, slot: Slot, give_up: GiveUp) -> Exit:
        node, _, binding = slot.bindings[0]
        environ = {**command.defaults, **self.process_context.environ, **command.env, **self.node_environment(node)}
        if binding:
            environ = binding.apply(environ)
        if command.stop_code is not None:
            environ |= python_hooks(environ)
        exit = run_process(command, environ, self.process_context.folder, self.stop_signal, give_up)
        return exit if exit.ok else dataclasses.replace(exit, node=node)

    def command_of_launcher(self, spec: WorkerSpec, name: str) -> Callable[[GiveUp], Exit]:
        """A function that has the site's launcher start the stubs of the group `name`, and waits for it."""
        bindings = spec.slot.bindings
        hosts = [node for node, processes, _ in bindings for _ in range(processes)]
        cores = max(processes * ((binding and binding.threads) or 1) for _, processes, binding in bindings)
        stub = self.software_stub if spec.command.software else STUB
        launch = self._new_launch(hosts, [*stub, name], launcher=spec.launcher_name, cores=cores)
        return self._runner(launch, spec.command.log)

    def in_background(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._background.discard(thread)

        self._background.add(thread := threading.Thread(target=run, daemon=True))
        thread.start()

    def _new_launch(self, hosts: Sequence[str], argv: Sequence[str], **keys: Any) -> Launch:
        folder = self.scratch / str(next(self._launches))
        folder.mkdir()
        path = self.process_context.environ.get("PATH")
        return Launch(tuple(hosts), argv, folder, path=path, gpus=self.resources.granted_gpus, **keys)

    def _runner(self, launch: Launch, log: str, timeout: float | None = None) -> Callable[[GiveUp], Exit]:
        start = fork.command(launch) if self.site.is_local and not launch.mpi else launch_command(self.site, launch)
        context = self.process_context
        # The stop code gives it time to end by itself when the job does. Ranks among its children are the agents' care.
        command = Command(start.argv, log, timeout=timeout, stop_code=0, if_frozen="ignore")
        environ = start.environment(context.environ)
        return lambda give_up: run_process(command, environ, context.folder, self.stop_signal, give_up)

    def _launch_agents(self, nodes: Sequence[str], order: Mapping[str, Any], give_up: GiveUp) -> Exit:
        launch = self._new_launch(nodes, [], mpi=False)
        write_record(launch.folder / "agents.json", order, durable=False)
        path = [str(Path(__file__).parents[2]), *(os.path.abspath(entry) for entry in sys.path[1:])]
        argv = [sys.executable, "-I", "-S", "-c", _AGENT, str(launch.folder), *path]
        return self._runner(dataclasses.replace(launch, command=argv), str(launch.folder / "agents.log"))(give_up)

    def _listed_nodes(self) -> Sequence[str] | None:
        allocation = provider_for(self.site, self.scratch).allocation()
        return allocation.nodes if allocation and not allocation.outdated else None

    def _answering_nodes(self, nodes: Sequence[str]) -> set[str]:
        """The nodes on which the site's launcher can start a process."""
        launch = self._new_launch(nodes, ["/bin/sh", "-c", f'echo "present:$(printenv "${RANK_VARIABLE}")"'], mpi=False)
        log = launch.folder / "health-check.log"
        exit = self._runner(launch, str(log), self.site.command_timeout)(self.stop_signal.ending.is_set)
        answers = set(log.read_text(errors="replace").split())
        if exit.ok or self.stop_signal.ending.is_set():
            return set(nodes)
        return {node for rank, node in enumerate(nodes) if f"present:{rank}" in answers}

    def _port(self, slot: Slot) -> int:
        if not self.site.is_local:
            # Below the ports that the kernel hands out, and different for launches that share a node.
            return 20000 + (zlib.crc32(self.job.encode()) + slot.number) % 12000
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])
