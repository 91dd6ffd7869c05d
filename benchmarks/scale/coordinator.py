"""The CPU time of the real coordinator and of a real server, with simulated groups on their real sockets.

python -m benchmarks scale_coordinator [--groups N...]
"""

import argparse
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from benchmarks.results import at_most, figure, report, report_text
from hpcdl.control.server import ControlServer
from hpcdl.train.param_server.cluster_spec import COORDINATOR, ClusterSpec
from hpcdl.train.param_server.coordinator import Coordinator
from hpcdl.train.param_server.rpc import Connection, Listener, Message, Speaker
from hpcdl.train.param_server.server import Server

SERVER = "server 0"
GROUPS_PER_PROCESS = 2500
"""A group has two sockets, and each takes two open files."""
REQUESTS = 10_000
"""Of each kind, at least."""
LOSSES = 50
DEADLINE = 120
WEIGHTS = np.ones(4, "float32")
BOUNDS = {"next": None, "next with `max_staleness: 2`": 2, "next in lockstep": 0}
MEETING, PUSH, LOSS, IDLE = "meet", "push in lockstep", "loss", "idle"


def _allow_open_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _helper(pipe: Pipe, folder: Path, name: str) -> None:
    """Serves, and answers each word on the pipe with the CPU time of all its threads."""
    _allow_open_files()
    cluster = ClusterSpec.read(folder)
    listener = Listener(cluster, name)
    helper = Coordinator(cluster, listener) if name == COORDINATOR else Server(cluster, listener, None)
    threading.Thread(target=helper.serve, daemon=True).start()
    while pipe.recv():
        pipe.send(time.process_time())


def _request(kind: str, group: int, groups: int) -> Message:
    if kind == MEETING:
        return Message("meet", {"way": "gather", "value": False})
    if kind == PUSH:
        fields = {"server": 0, "groups": [group], "together": groups, "weight": 1.0, "share": 1 / groups}
        return Message("push", fields, [WEIGHTS])
    ends = {"start": 0, "pause_at": 2**40, "end": 2**40}
    interval = {"number": list(BOUNDS).index(kind), **ends, "period": 1, "max_lead": BOUNDS[kind]}
    fields = {"sync_interval": interval, "pause": False, "scalar_overrides": {}, "tally": {"rounds": 1, "samples": 8}}
    return Message("next", fields, named={"loss": np.ones(2)})


def _groups(pipe: Pipe, folder: Path, groups: range) -> None:
    """For each order on the pipe, all these groups make a request in each of some rounds."""
    _allow_open_files()
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 2 * len(groups) + 8)
    cluster = ClusterSpec.read(folder)
    lines = {name: [Connection(cluster, name, Speaker(group, 0)) for group in groups] for name in (COORDINATOR, SERVER)}
    while order := pipe.recv():
        kind, rounds = order
        own = lines[SERVER if kind == PUSH else COORDINATOR]
        requests = [_request(kind, group, cluster.groups).frames(Speaker(group, 0)) for group in groups]
        for _ in range(rounds):
            for line, frames in zip(own, requests, strict=True):
                line.socket.send_multipart(frames)
            assert all(line.receive().kind == "ok" for line in own)
        pipe.send(None)


@contextmanager
def _process(function: Callable[..., None], *arguments: Any) -> Iterator[Pipe]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _ask(pipes: list[Pipe], order: Any) -> list[Any]:
    for pipe in pipes:
        pipe.send(order)
    if not all(pipe.poll(DEADLINE) for pipe in pipes):
        raise TimeoutError(f"{order} was not done within {DEADLINE} s")
    return [pipe.recv() for pipe in pipes]


def measure(groups: int) -> dict[str, float]:
    """CPU seconds for one request of each kind, for a loss, and for an idle second. A round has `groups` requests."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        supervisor = ControlServer(Path(scratch, "control.json"))
        stack.callback(supervisor.close)
        cluster = ClusterSpec(Path(scratch, "cluster"), [1] * groups, shared=supervisor.root)
        cluster.create()
        helpers = {name: stack.enter_context(_process(_helper, cluster.folder, name)) for name in (COORDINATOR, SERVER)}
        parts = [
            range(first, min(first + GROUPS_PER_PROCESS, groups)) for first in range(0, groups, GROUPS_PER_PROCESS)
        ]
        drivers = [stack.enter_context(_process(_groups, cluster.folder, part)) for part in parts]
        server, coordinator = Connection(cluster, SERVER), Connection(cluster, COORDINATOR)
        stack.callback(server.close)
        stack.callback(coordinator.close)
        span = {"rule": "add", "dtype": "float32", "pieces": [{"name": "w", "start": 0, "stop": WEIGHTS.size}]}
        server.ask(Message("setup", {"server": 0, "spans": [span]}))
        server.ask(Message("put", {"server": 0}, [WEIGHTS]))
        seconds = {}

        @contextmanager
        def timed(kind: str, count: int) -> Iterator[None]:
            helper = [helpers[SERVER if kind == PUSH else COORDINATOR]]
            before = _ask(helper, True)[0]
            yield
            seconds[kind] = (_ask(helper, True)[0] - before) / count

        rounds = -(-REQUESTS // groups)
        for kind in (*BOUNDS, MEETING, PUSH):
            _ask(drivers, (kind, 1))  # the first round connects, and begins the sync interval
            with timed(kind, rounds * groups):
                _ask(drivers, (kind, rounds))
        with timed(IDLE, 1):
            time.sleep(1)
        lost = range(groups)[1:][-LOSSES:]
        with timed(LOSS, len(lost)):
            for group in lost:  # a launch that asks to be let in is the news that the one before was lost
                coordinator.socket.send_multipart(Message("assemble", {}).frames(Speaker(group, 1)))
            coordinator.ask(Message("choices", {}))
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="+", default=[100, 1000, 10_000])
    counts = parser.parse_args().groups
    results = [measure(groups) for groups in counts]
    sizes = ", ".join(f"{groups:,}" for groups in counts)
    for kind in (*BOUNDS, MEETING, PUSH, LOSS):
        each = ", ".join(figure(1e6 * seconds[kind]) for seconds in results)
        note = f"{each} µs" + (
            "" if kind == LOSS else f"; the largest round: {figure(results[-1][kind] * counts[-1])} s"
        )
        what = f"CPU for one {kind}: {counts[-1]:,} groups over {counts[0]:,}"
        report(what, results[-1][kind] / results[0][kind], aim=at_most(2), note=note)
    report_text(f"CPU in an idle second, {sizes} groups", ", ".join(figure(1e3 * s[IDLE]) for s in results) + " ms")


if __name__ == "__main__":
    main()
