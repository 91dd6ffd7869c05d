"""Keeps the next launch of each running group ready, so that a restart does not load the framework again."""

from dataclasses import replace

from hpcdl.job.launcher import Launcher
from hpcdl.job.worker_group import WorkerGroup, WorkerSpec
from hpcdl.train.param_server.cluster_spec import INCARNATION_VARIABLE
from hpcdl.train.standby import STANDBY


class Standbys:
    """The standbys of a job's groups. Each has imported its framework, and waits before it starts MPI or uses a GPU.

    Groups are known by their first rank.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._waiting: dict[int | None, tuple[object, WorkerGroup]] = {}
        self._without_standby: dict[int | None, tuple[object, WorkerSpec, WorkerGroup]] = {}

    def start(self, spec: WorkerSpec) -> WorkerGroup:
        """Starts a group, from a standby if there is one for the very same processes."""
        command, launcher = spec.command, self._launcher
        if not (command.takes_standby and spec.as_ranks and launcher.site.warm_restarts):
            return launcher.start(spec)
        nodes = [(*binding, launcher.node_environment(binding[0])) for binding in spec.slot.bindings]
        needs = nodes, command.software, {**command.defaults, **command.env, INCARNATION_VARIABLE: ""}
        offers, group = self._waiting.pop(command.first_rank, (None, None))
        if not (group and offers == needs and group.release(launcher.with_rendezvous(spec))):
            if group:
                group.abandon()
            group = launcher.start(spec)
        self._without_standby[command.first_rank] = needs, spec, group
        return group

    def replenish(self) -> None:
        """Starts a standby for each running group that has not had one yet."""
        pending, self._without_standby = self._without_standby, {}
        most = self._launcher.site.max_launches
        for first_rank, (needs, spec, group) in pending.items():
            is_too_many = most and self._launcher.needs_launcher(spec) and 2 * (len(self._waiting) + 1) > most
            if not (group.future.done() or is_too_many or self._launcher.stop_signal.warned):
                command = replace(spec.command, argv=[*spec.command.argv, STANDBY])
                self._waiting[first_rank] = needs, self._launcher.start(replace(spec, command=command, standby=True))

    def take_all(self) -> list[WorkerGroup]:
        waiting, self._waiting = self._waiting, {}
        return [group for _, group in waiting.values()]
