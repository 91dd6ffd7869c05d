"""One exchange of 100 MB with a server, beside a bare ZeroMQ round trip of as many bytes and the optimizer's update.

python -m benchmarks exchange [--optimizer sgd|adam]

The exchange is all that Downpour does between having the gradients and having the new weights in the model.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zmq

from benchmarks.results import at_most, figure, report_ratio
from benchmarks.strategies.common import MODELS, synthetic
from hpcdl.train.task import Task, rank_environment
from tests.train.cluster_launches import cluster_launch

WIDTH, REPEATS = 5000, 12
ECHO = """
import zmq
socket = zmq.Context().socket(zmq.ROUTER)
print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
while True:
    socket.send_multipart(socket.recv_multipart(copy=False), copy=False)
"""


def measure(task, port):
    from hpcdl.frameworks import keras
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.control import StopRequest
    from hpcdl.train.learner import Setup
    from hpcdl.train.param_server.batch_dispatcher import Turn
    from hpcdl.train.param_server.cluster_spec import ClusterSpec
    from hpcdl.train.param_server.coordinator_client import CoordinatorClient
    from hpcdl.train.param_server.member import Member

    setup = Setup(TrainSpec.model_validate(task.spec), task, keras.world())
    member = Member(keras, setup, StopRequest(None), CoordinatorClient(ClusterSpec.read(task.cluster), 0, setup.group))
    strategy, learner = member.strategy, member.training.context.learner
    replica, batch = learner.replica, learner.load(next(learner.data.feed().epoch(4)))
    gradients, loss = replica.gradients(batch)
    replica.gradients = lambda _: (gradients, loss)
    payload = np.ones(sum(buffer.size for buffer in strategy.layout.buffers), "float32")
    echo = zmq.Context.instance().socket(zmq.DEALER)
    echo.connect(f"tcp://127.0.0.1:{port}")
    variants = {
        "round trip": lambda: (echo.send(payload, copy=False), echo.recv(copy=False)),
        "update": lambda: replica.apply(gradients),
        "exchange": lambda: (strategy.step(batch), strategy.exchange(Turn(range(1)))),
    }
    strategy.go_on()
    times = {name: [] for name in variants}
    for _ in range(REPEATS):
        for name, variant in variants.items():
            if name == "update":
                variant()  # the first after an exchange would copy the weights out of the buffer that they came in
            started = time.perf_counter()
            variant()
            times[name].append(time.perf_counter() - started)
    median = {name: statistics.median(values[3:]) * 1e3 for name, values in times.items()}
    what = f"Exchanging {payload.nbytes / 1e6:.0f} MB over a round trip and the update"
    pair = median["exchange"], median["round trip"] + median["update"]
    report_ratio(what, pair, "ms", at_most(1.5), f"the update: {figure(median['update'])}")
    echo.close(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(Task.read(Path(options.measure[0])), options.measure[1])
    with tempfile.TemporaryDirectory() as temporary:
        folder, x = Path(temporary), np.random.default_rng(0).normal(size=(100, 8)).astype("float32")
        spec = {"data": synthetic(folder / "data", x=x, y=x[:, :1]), "inputs": "x", "targets": "y", "xla": False}
        spec |= {"model": f"{MODELS}:wide", "args": {"width": WIDTH, "optimizer": options.optimizer}}
        task = cluster_launch(folder / "fit", spec | {"strategy": "downpour"}, [1]).folder / "task.json"
        env = rank_environment(1, 2) | dict(os.environ)
        server = subprocess.Popen([sys.executable, "-m", "hpcdl.train.param_server", task, "server", "0"], env=env)
        echo = subprocess.Popen([sys.executable, "-c", ECHO], stdout=subprocess.PIPE, text=True, env=env)
        try:
            command = [sys.executable, "-m", __spec__.name, "--measure", task, echo.stdout.readline().strip()]
            subprocess.run(command, env=env, check=True, timeout=300)
        finally:
            for process in (server, echo):
                process.kill()
                process.wait()


if __name__ == "__main__":
    main()
