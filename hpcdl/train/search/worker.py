"""One rank that trains trial after trial, and so loads its framework only once."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import TrainSpec
from hpcdl.train import failure
from hpcdl.train.framework import load_framework
from hpcdl.train.group import Group
from hpcdl.train.launch import perform
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE
from hpcdl.train.search.channel import Mailbox, TrialEvent
from hpcdl.train.search.pruning_hook import PruningHook
from hpcdl.train.search.worker_reset import WorkerReset
from hpcdl.train.task import EXIT_RELAUNCH, EXIT_STOPPED, Task


def work(mailbox: Mailbox, pruning_hook: PruningHook, framework: str, device: str) -> int:
    """Trains the trials that arrive, and returns the exit code. `framework` is loaded before the first is known."""
    gc.disable()
    group = load_framework(framework).world()
    pruning_hook.listen()
    is_chief = group.leads and os.environ.get(GROUP_VARIABLE, "0") == "0"
    worker_reset = WorkerReset()
    worker_reset.preload(framework, device)
    # Or else collections would walk through all of the framework's objects, as it loads and after each trial.
    gc.freeze()
    gc.enable()
    while order := group.broadcast(mailbox.next_order(pruning_hook.was_told_to_stop) if group.leads else None):
        with _printing_to(order.log if is_chief else None):
            try:
                task = Task.read(Path(order.task))
                spec = TrainSpec.model_validate(task.spec)
                worker_reset.preload(framework_of(spec), spec.device)
                pruning_hook.begin(order)
                note = _train(task, pruning_hook, group)
            except BaseException as error:
                failure.leave(error)
        if note is None:
            return EXIT_RELAUNCH
        worker_reset.reset()
        replace_worker = any(group.all_gather(worker_reset.needs_replacing))
        if is_chief:
            mailbox.send(replace(note, replace_worker=replace_worker))
    return EXIT_STOPPED if group.broadcast(group.leads and pruning_hook.was_told_to_stop()) else 0


def _train(task: Task, pruning_hook: PruningHook, group: Group) -> TrialEvent | None:
    """Runs one trial, and returns how it has ended. None if it needs new processes."""
    try:
        code = perform(task, pruning_hook)
    except failure.NotFinite as error:
        # Diverging is everyday work in a search, and not worth new processes if all ranks have seen it.
        if task.cluster or (isinstance(error, failure.WeightsNotFinite) and group.size > 1):
            raise
        print(failure.explain(error), file=sys.stderr)  # noqa: T201
        return TrialEvent("nan", message=str(error))
    if code == EXIT_RELAUNCH:
        return None
    if pruning_hook.metric_error:
        return TrialEvent("no metric", message=pruning_hook.metric_error)
    return TrialEvent("stopped" if code == EXIT_STOPPED else "complete")


@contextmanager
def _printing_to(log: str | None) -> Iterator[None]:
    """A block whose output goes to the file `log`, also that of native code."""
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
