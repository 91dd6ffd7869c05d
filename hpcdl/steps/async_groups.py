"""Runs the groups of an asynchronous training to the end, and starts a lost group again while the others train on."""

import dataclasses
import logging
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from hpcdl.spec.base import format_duration
from hpcdl.steps.commands import Command, Exit
from hpcdl.steps.job import Job, Launches, RunningCommand, StepFailed, chain_replacements
from hpcdl.steps.ranks import Relaunch
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.store.atomic import read_record, write_record
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE, INCARNATION_VARIABLE, ClusterSpec, MembershipStatus
from hpcdl.train.task import EXIT_RELAUNCH
from hpcdl.train.watchdog import Silence

log = logging.getLogger(__name__)

_TICK = 0.1
_GROUPS_PER_TICK = 2000
_EXIT_TIME = 60.0
_STALL_TIME = 30.0
"""The seconds for the coordinator to name the group that holds up a training, before all groups count as hung."""


def start_group(
    launches: Launches, cluster: ClusterSpec, command: Command, group: int, incarnation: int = 0
) -> RunningCommand:
    """Starts the ranks of one of the cluster's groups, as an MPI world of their own."""
    ranks = cluster.ranks_of(group)
    env = {**command.env, GROUP_VARIABLE: str(group), INCARNATION_VARIABLE: str(incarnation)}
    return launches.start(dataclasses.replace(command, env=env, first_rank=ranks.start), ranks)


class AsyncGroups:
    """The launches of one training's groups, as the supervisor starts, watches and replaces them."""

    def __init__(self, job: Job, cluster: ClusterSpec, launches: Launches, command: Command, layout: Path) -> None:
        self._job, self._cluster, self._launches, self._command, self._layout = job, cluster, launches, command, layout
        self._incarnations = [0] * cluster.groups
        self._groups: dict[int, RunningCommand] = {}
        self._status = MembershipStatus(list(range(cluster.groups)))
        self._needs_all_groups = job.data_is_shared_out
        """Whether each group has its own part of the data, so that the training cannot go on without one."""
        self._unrecovered: tuple[Exit, str] | None = None

    def run(
        self, helpers: Mapping[str, RunningCommand], helper_nodes: set[str], tick: Callable[[], str | None]
    ) -> tuple[Exit, str]:
        """Runs the groups until the training ends, or fails so that all must go back to a checkpoint.

        Returns the exit, and the name of the group or helper that it belongs to. Raises Relaunch to form new groups.
        """
        for group in range(self._cluster.groups):
            self._start(group)
        stall = Silence()
        # When the job is told to end, each launch is given its time to save and is then ended, so this loop ends too.
        while True:
            exits = {group: exit for group, running in self._groups.items() if (exit := running.exit())}
            ended = {subject: exit for subject, running in helpers.items() if (exit := running.exit())}
            if any(map(_ended_normally, exits.values())) or (
                len(ended) == len(helpers) and all(e.ok for e in ended.values())
            ):
                return self._finish(helpers)
            for group, exit in exits.items():
                if exit.code == EXIT_RELAUNCH:
                    return exit, _subject(group)
            for subject, exit in ended.items():
                if not exit.ok:
                    return exit, subject
            if exits:
                self._replace(exits, helper_nodes)
            status, stalled = self._read_status(), tick()
            if status.deserted or not self._groups:
                return self._begin_again()
            self._end_the_overdue(status, stalled)
            self._give_up_the_idle(status)
            silence = stall.look((stalled, sum(self._incarnations), status.someone_starts))
            if stalled and silence > _STALL_TIME and not status.someone_starts:
                for running in (*self._groups.values(), *helpers.values()):
                    running.abandon(stalled)
                return Exit(-signal.SIGTERM, hung=stalled), "the training"
            time.sleep(_TICK * max(1, len(self._groups) / _GROUPS_PER_TICK))

    def _read_status(self) -> MembershipStatus:
        self._status = self._cluster.status() or self._status
        return self._status

    def _start(self, group: int) -> None:
        incarnation = self._incarnations[group]
        self._groups[group] = start_group(self._launches, self._cluster, self._command, group, incarnation)

    def _mark_lost(self, groups: list[int]) -> None:
        for group in groups:
            self._incarnations[group] += 1
            self._groups.pop(group).abandon()
        self._cluster.announce_losses({group: self._incarnations[group] for group in groups})

    def _replace(self, failures: dict[int, Exit], helper_nodes: set[str]) -> None:
        """Starts the failed groups again, and moves all groups that were on a lost node to its spare."""
        lost = list(failures)
        self._mark_lost(lost)  # first, so that the others need not wait while a spare is made ready
        changes: dict[str, str | None] = {}
        for group, exit in failures.items():
            subject = _subject(group)
            self._job.raise_if_ended_with_job(exit)
            if self._job.warned and exit.is_accident:
                self._unrecovered = exit, subject  # the others have yet to save
            elif not changes.keys() & set(exit.lost):
                changes = chain_replacements(changes, self._job.recover(exit, subject))
        if self._unrecovered:
            return
        nodes = {group: self._nodes_of(group) for group in (*lost, *(self._groups if changes else ()))}
        hit = [group for group in nodes if group in self._groups and nodes[group] & changes.keys()]
        dropped = {node for node, spare in changes.items() if not spare}
        # The other nodes of a group that cannot start again would be idle, so the groups are then formed anew.
        is_split = any(own & dropped and own - dropped for own in nodes.values())
        has_other_data = self._job.data_is_shared_out != self._needs_all_groups or (dropped and self._needs_all_groups)
        if helper_nodes & changes.keys() or is_split or has_other_data:
            raise Relaunch
        if changes:
            self._mark_lost(hit)
            self._move(changes)
        for group in (*lost, *hit):
            if not nodes[group] & dropped:
                self._start(group)

    def _move(self, changes: dict[str, str | None]) -> None:
        self._launches.move({node: spare for node, spare in changes.items() if spare})
        if layout := read_record(self._layout):
            groups = [[new for node in group if (new := changes.get(node, node))] for group in layout["groups"]]
            write_record(self._layout, layout | {"groups": groups})

    def _nodes_of(self, group: int) -> set[str]:
        return {self._launches.node_of_rank[rank] for rank in self._cluster.ranks_of(group)}

    def _end_the_overdue(self, status: MembershipStatus, stalled: str | None) -> None:
        """Ends the groups that the coordinator reports as making no progress."""
        for group, incarnation, seconds in status.overdue:
            # The chief's own record of its progress knows when it saves, which may take long.
            if (
                group in self._groups
                and incarnation == self._incarnations[group]
                and (stalled or group != status.chief)
            ):
                self._groups[group].abandon(f"made no progress for {format_duration(seconds)}")

    def _give_up_the_idle(self, status: MembershipStatus) -> None:
        """Drops the groups that keep failing before they train. The others' progress would hide their restarts."""
        for group in [int(name) for name, count in status.idle_incarnations.items() if count >= MOST_TRIES]:
            if group not in self._groups:
                continue
            nodes = ", ".join(sorted(self._nodes_of(group))[:10])
            problem = f"group {group}, on {nodes}, was lost {MOST_TRIES} times in a row before it had trained"
            if self._needs_all_groups:
                raise StepFailed(f"{problem}, and no other group has its part of the data", "node_failure")
            log.warning("%s; going on without it", problem)
            self._mark_lost([group])

    def _finish(self, helpers: Mapping[str, RunningCommand]) -> tuple[Exit, str]:
        """Waits for the groups to exit once the outputs are written. A group that is restarting is not waited for."""
        members = {group: self._groups[group] for group in self._read_status().members if group in self._groups}
        deadline = time.monotonic() + _EXIT_TIME
        while not all(one.exit() for one in (*members.values(), *helpers.values())) and time.monotonic() < deadline:
            time.sleep(_TICK / 5)
        for group, running in self._groups.items():
            if (exit := running.exit()) and _ended_normally(exit):
                return exit, _subject(group)
        for group, running in members.items():
            return running.exit() or Exit(-signal.SIGTERM, hung="did not end"), _subject(group)
        return self._begin_again()

    def _begin_again(self) -> tuple[Exit, str]:
        if self._unrecovered:
            return self._unrecovered
        raise Relaunch


def _subject(group: int) -> str:
    return f"the training (group {group})"


def _ended_normally(exit: Exit) -> bool:
    return exit.ok or exit.stopped
