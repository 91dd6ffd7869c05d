"""Starts commands on the nodes of a job, directly or through a launcher."""

import dataclasses
import itertools
import os
import signal
import socket
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.cluster.launchers import Launch, launch_command
from hpcdl.cluster.mpi import mpi_environment, own_ranks_environment
from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.table import provider_for
from hpcdl.cluster.vitals import FROZEN_AFTER
from hpcdl.job import rank
from hpcdl.job.binding import usable_cores
from hpcdl.job.enter_software import OWN_VARIABLES
from hpcdl.job.launch_watch import LaunchWatch
from hpcdl.job.node_health import NodeHealth
from hpcdl.job.process import run_process
from hpcdl.job.slots import JobResources, Slot, find_resources
from hpcdl.job.stop_signal import StopSignal
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Command, Exit, GiveUp, Shape, log_tail
from hpcdl.store.atomic import write_record
from hpcdl.store.secrets import Secrets

_WRAPPER = "import sys; sys.path.append(sys.argv[1]); from hpcdl.job.rank import main; main(sys.argv[2])"
_NODE_FAILURE = "srun: error: Node failure on"


@dataclasses.dataclass(frozen=True)
class ProcessContext:
    """Where commands start, and with what."""

    folder: str
    environ: Mapping[str, str]


class Launcher:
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
        self.process_context = ProcessContext(os.getcwd(), dict(os.environ))
        self.data: dict[str, str] = {}
        """Where each node finds the step's data."""
        self.leftovers: list[str] = []
        """Folders to remove from every node at the end."""
        self.software: Sequence[str] = ()
        """The words that start a command in the step's software."""
        self.secrets = Secrets()
        self._allocated = allocation.nodes
        self.health = NodeHealth(self._listed_nodes, self._answering_nodes)
        self._launches = itertools.count(1)
        self._host = socket.gethostname().partition(".")[0]

    def is_here(self, node: str) -> bool:
        return self.site.is_local or node.partition(".")[0] == self._host

    def lost_among(self, nodes: Sequence[str]) -> tuple[str, ...]:
        others = [node for node in dict.fromkeys(nodes) if not self.is_here(node)]
        if not others or self.stop_signal.ending.is_set():
            return ()
        excluded = {*others, *self.health.lost}
        witnesses = sorted((node for node in self._allocated if node not in excluded), key=self.is_here)
        return self.health.missing(others, witnesses[-1] if witnesses else None)

    def _listed_nodes(self) -> Sequence[str] | None:
        allocation = provider_for(self.site, self.scratch).allocation()
        return allocation.nodes if allocation and not allocation.outdated else None

    def _answering_nodes(self, nodes: Sequence[str]) -> set[str]:
        log = self.scratch / f"health-check-{next(self._launches)}.log"
        command = Command(["/bin/sh", "-c", 'echo "present:$HPCDL_NODE"'], str(log), timeout=self.site.command_timeout)
        exit = self._launch(command, Slot(0, [(node, 1, None) for node in nodes]), None, False, bool)
        answers = {word.removeprefix("present:") for word in log.read_text(errors="replace").split()}
        return set(nodes) if exit.ok or self.stop_signal.ending.is_set() else answers & set(nodes)

    def in_software(self, command: Command) -> Command:
        """For the step's own commands. The job's helpers, such as staging, stay in hpcdl's environment."""
        if not self.software:
            return command
        env = {**command.env, OWN_VARIABLES: " ".join(command.env)}
        return dataclasses.replace(command, env=env, software=self.software)

    def without_secrets(self, exit: Exit) -> Exit:
        return dataclasses.replace(exit, tail=self.secrets.hide(exit.tail))

    def node_environment(self, node: str) -> dict[str, str]:
        return {"HPCDL_NODE": node, **({"HPCDL_DATA": self.data[node]} if node in self.data else {})}

    def one_per_node(self) -> Slot:
        return Slot(0, [(node, 1, None) for node in self.resources.nodes])

    def run(self, command: Command, slot: Slot, shape: Shape, launcher_name: str | None, give_up: GiveUp) -> Exit:
        def unless_ending() -> bool | str | None:
            # When the job is ending, commands have their time to save.
            return not self.stop_signal.ending.is_set() and give_up()

        command = self.in_software(command)
        if shape.ranks:
            return self.run_ranks(command, slot, launcher_name, unless_ending)
        return self.run_plain(command, slot, unless_ending)

    def run_plain(self, command: Command, slot: Slot, give_up: GiveUp = bool) -> Exit:
        """Without MPI, once for each binding of the slot."""
        node, _, binding = slot.bindings[0]
        if len(slot.bindings) > 1 or not self.is_here(node):
            return self._blame_nodes(self._launch(command, slot, None, False, give_up), slot, give_up)
        environ = {**command.defaults, **self.process_context.environ, **command.env, **self.node_environment(node)}
        if binding:
            environ = binding.apply(environ)
        if command.stop_code is not None:
            environ |= rank.python_hooks(environ)
        exit = run_process(command, environ, self.process_context.folder, self.stop_signal, give_up)
        return exit if exit.ok else dataclasses.replace(self.without_secrets(exit), node=node)

    def run_aside(self, command: Command, node: str, give_up: GiveUp) -> Exit:
        """For a process whose failure says nothing of its node."""
        return self._launch(command, Slot(0, [(node, 1, None)]), None, False, give_up)

    def run_ranks(self, command: Command, slot: Slot, launcher_name: str | None = None, give_up: GiveUp = bool) -> Exit:
        first = slot.bindings[0][0]
        meeting = {"MASTER_ADDR": "127.0.0.1" if self.site.is_local else first, "MASTER_PORT": str(self._port(slot))}
        meeting |= {name: value for name, value in self.added_by_step().items() if name in meeting}
        env = {**meeting, **mpi_environment(self.site, self.process_context.environ)}
        if sys.executable in command.argv:
            own = own_ranks_environment(self.site)
            env |= {name: value for name, value in own.items() if name not in self.added_by_step()}
        env |= command.env
        exit = self._launch(dataclasses.replace(command, env=env), slot, launcher_name, True, give_up)
        return self._blame_nodes(exit, slot, give_up)

    def _blame_nodes(self, exit: Exit, slot: Slot, give_up: GiveUp) -> Exit:
        """When a node dies, the first to complain is a rank on another, long before the scheduler knows."""
        if exit.ok or exit.stopped or give_up() is True:
            return exit
        return dataclasses.replace(exit, lost=self.lost_among([node for node, _, _ in slot.bindings]))

    def added_by_step(self) -> dict[str, str]:
        return dict(self.process_context.environ.items() - os.environ.items())

    def _port(self, slot: Slot) -> int:
        if not self.site.is_local:
            # Below the ports that the kernel hands out, and different for launches that share a node.
            return 20000 + (zlib.crc32(self.job.encode()) + slot.number) % 12000
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])

    def _launch(self, command: Command, slot: Slot, launcher_name: str | None, mpi: bool, give_up: GiveUp) -> Exit:
        folder = self.scratch / str(next(self._launches))
        folder.mkdir()
        hosts = tuple(node for node, processes, _ in slot.bindings for _ in range(processes))
        self._describe(folder, command, slot, mpi)
        environ = self.process_context.environ
        wrapper = [sys.executable, "-I", "-S", "-c", _WRAPPER, str(Path(__file__).parents[2]), str(folder)]
        cores = max(processes * ((binding and binding.threads) or 1) for _, processes, binding in slot.bindings)
        launch = Launch(
            hosts, wrapper, folder, launcher_name, environ.get("PATH"), mpi, self.resources.granted_gpus, cores
        )
        start = launch_command(self.site, launch)
        watch = LaunchWatch(folder, give_up, mpi, self.stop_signal.for_many(len(hosts)).period)

        def is_stuck() -> bool:
            return watch.is_stuck() or (mpi and not self.health.lost.isdisjoint(hosts))

        # The ranks' wrappers send the signal. Any stop code makes the launcher be given time to end by itself.
        outer = Command(
            start.argv, command.log, timeout=command.timeout, stop_code=0 if command.saves_when_warned else None
        )
        environ = start.environment(environ)
        # The ranks may be among the launcher's children, and their wrappers can say more.
        exit = run_process(
            outer, environ, self.process_context.folder, self.stop_signal, is_stuck, frozen_after=3 * FROZEN_AFTER
        )
        if exit.ok and not self._has_really_ended(watch, hosts, command.log):
            exit = Exit(-signal.SIGKILL, tail="the launcher ended well, but not all of its processes did")
        return self.without_secrets(watch.conclude(exit))

    def _has_really_ended(self, watch: LaunchWatch, hosts: Sequence[str], log: str) -> bool:
        """srun exits with 0 when the only ranks that were still running are lost with their node."""
        is_plain = watch.has_last_word() and (len(set(hosts)) == 1 or self.site.scheduler != "slurm")
        if not is_plain:
            listed = self._listed_nodes()
            if not set(hosts) <= set(listed) if listed else _NODE_FAILURE in log_tail(log):
                return False
        return watch.has_last_word(0 if self.stop_signal.ending.is_set() else self.site.file_grace)

    def _describe(self, folder: Path, command: Command, slot: Slot, mpi: bool) -> None:
        size = sum(processes for _, processes, _ in slot.bindings)
        stop_signal = self.stop_signal.for_many(size)
        nodes = [
            {"name": node, "ranks": processes, "env": self.node_environment(node), "binding": binding and vars(binding)}
            for node, processes, binding in slot.bindings
        ]
        description = {
            "command": vars(command),
            "folder": self.process_context.folder,
            # Not every launcher passes the environment on.
            "setup": self.added_by_step(),
            "stop_signal": [stop_signal.file, stop_signal.at, stop_signal.period],
            "nodes": nodes,
            "size": size,
            "mpi": mpi,
            "bundled_mpi": self.site.mpi == "bundled",
            # Cores are not ours to hand out on a machine that other jobs use as well.
            "bind": self.resources.cores == len(usable_cores()) if self.site.is_local else self.site.exclusive,
        }
        write_record(folder / rank.DESCRIPTION, description, private=True)
