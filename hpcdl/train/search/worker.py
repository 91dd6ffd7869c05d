"""One rank that trains trial after trial, and so loads TensorFlow only once."""

import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mpi4py import MPI

from hpcdl.train import failure
from hpcdl.train.group import Group
from hpcdl.train.launch import perform
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE
from hpcdl.train.search.channel import Assignment, Mailbox, TrialEvent
from hpcdl.train.search.pruning_hook import PruningHook
from hpcdl.train.task import EXIT_STOPPED, Task

_GATHERING_TIME = 3.0


def work(mailbox: Mailbox, pruning_hook: PruningHook) -> int:
    pruning_hook.listen()
    group, aside = Group.world(), MPI.COMM_WORLD.Dup()
    is_chief = group.leads and os.environ.get(GROUP_VARIABLE, "0") == "0"
    gc.disable()
    from hpcdl.train.search.worker_reset import WorkerReset  # after MPI has been checked, as TensorFlow is slow to load

    worker_reset = WorkerReset()
    # Or else collections would walk through all of TensorFlow's objects, as it loads and after each trial.
    gc.freeze()
    gc.enable()
    while order := group.broadcast(mailbox.next_order(pruning_hook.is_warned) if group.leads else None):
        with _printing_to(order.log if is_chief else None):
            try:
                note = _train(order, mailbox, pruning_hook, aside)
            except BaseException as error:
                failure.leave(error)
        worker_reset.reset()
        replace_worker = any(group.all_gather(worker_reset.needs_replacing))
        if is_chief:
            mailbox.send(replace(note, replace_worker=replace_worker))
    return EXIT_STOPPED if group.broadcast(pruning_hook.is_warned()) else 0


def _train(order: Assignment, mailbox: Mailbox, pruning_hook: PruningHook, aside: MPI.Intracomm) -> TrialEvent:
    pruning_hook.begin(order)
    task = Task.read(Path(order.task))
    try:
        code = perform(task, pruning_hook)
    except failure.NotFinite as error:
        # Diverging is everyday work in a search, and not worth new processes if all ranks have seen it.
        if task.cluster or not _all_arrive(aside):
            raise
        print(failure.explain(error), file=sys.stderr)  # noqa: T201
        return TrialEvent(mailbox.worker, "nan", message=str(error))
    if pruning_hook.complaint:
        return TrialEvent(mailbox.worker, "no metric", message=pruning_hook.complaint)
    return TrialEvent(mailbox.worker, "stopped" if code == EXIT_STOPPED else "complete")


def _all_arrive(communicator: MPI.Intracomm) -> bool:
    barrier, deadline = communicator.Ibarrier(), time.monotonic() + _GATHERING_TIME
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def _printing_to(log: str | None) -> Iterator[None]:
    """For native code too."""
    if log is None:
        yield
        return
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(log, "ab") as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
