"""`python -m hpcdl.train.param_server TASK.json server|relay NUMBER`: one process beside the groups."""

import logging
import signal
import sys
import threading
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import GRADIENT_STRATEGIES, TrainSpec
from hpcdl.train import failure
from hpcdl.train.framework import load_framework
from hpcdl.train.param_server.cluster_spec import COORDINATOR, ClusterSpec
from hpcdl.train.param_server.coordinator import Coordinator
from hpcdl.train.param_server.relay import Relay
from hpcdl.train.param_server.rpc import Listener
from hpcdl.train.param_server.server import Server
from hpcdl.train.task import Task


def serve(task: Task, role: str, number: int) -> None:
    assert task.cluster
    cluster, spec = ClusterSpec.read(task.cluster), TrainSpec.model_validate(task.spec)
    logging.getLogger("hpcdl").setLevel(logging.WARNING if number else logging.INFO)
    listener = Listener(cluster, f"{role} {number}")
    if role == "relay":
        Relay(cluster, listener, number).serve()
        return
    coordinator = None
    if number == 0:
        coordinator = threading.Thread(target=Coordinator(cluster, Listener(cluster, COORDINATOR)).serve, daemon=True)
        coordinator.start()
    has_optimizer = spec.strategy in GRADIENT_STRATEGIES  # the others' servers do without a framework
    optimizer = load_framework(framework_of(spec)).make_shard_optimizer(spec, cluster.groups) if has_optimizer else None
    Server(cluster, listener, optimizer).serve()
    if coordinator:
        coordinator.join(30)


def main() -> int:
    if len(sys.argv) != 4 or sys.argv[2] not in ("server", "relay") or not sys.argv[3].isdecimal():
        raise HpcdlError("usage: python -m hpcdl.train.param_server TASK.json server|relay NUMBER")
    # The groups need their servers for a last checkpoint, and then tell them to quit.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.excepthook = lambda thread: failure.leave(thread.exc_value or RuntimeError("a thread failed"))
    serve(Task.read(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
    return 0


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
