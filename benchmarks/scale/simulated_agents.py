"""A launcher that starts nothing, but speaks to the supervisor for all the agents that it is asked to start.

It notes in the file named by SIMULATION_EVENTS when all its agents have had a start or a stop. Once the file
SIMULATION_EVENTS.kill exists, the last agent reports that its rank was killed.
"""

import json
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

import zmq

from hpcdl.control.messages import encode

EVENTS = "SIMULATION_EVENTS"
AGENTS_PER_PROCESS = 2500
"""An agent's socket takes two open files."""


def _note(event: str, agents: int) -> None:
    with open(os.environ[EVENTS], "a") as file:
        file.write(json.dumps({"event": event, "agents": agents, "time": time.time()}) + "\n")


def _connect(contact: dict, node: str) -> zmq.Socket:
    socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey, socket.handshake_ivl = contact["key"].encode(), 0
    socket.connect(contact["address"])
    socket.send(encode("hello", node=node, mark=node))
    return socket


def _simulate(contact: dict, nodes: list[str], has_victim: bool) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    zmq.Context.instance().set(zmq.MAX_SOCKETS, len(nodes) + 1)
    sockets, poller = {_connect(contact, node): node for node in nodes}, zmq.Poller()
    for socket in sockets:
        poller.register(socket, zmq.POLLIN)
    ranks: dict[zmq.Socket, tuple[str, int]] = {}
    trigger, victim = Path(f"{os.environ[EVENTS]}.kill"), list(sockets)[-1]

    def report_exit(socket: zmq.Socket, code: int) -> None:
        launch, rank = ranks.pop(socket)
        socket.send(
            encode("exit", launch=launch, rank=rank, exit={"code": code, "rank": rank, "node": sockets[socket]})
        )

    while True:
        counts = {"start": 0, "stop": 0}
        for socket, _ in poller.poll(20):
            body = json.loads(socket.recv())
            if body["kind"] == "ping":
                socket.send(encode("pong"))
            elif body["kind"] == "start" and body["as_ranks"]:
                ranks[socket] = body["name"], body["ranks"][0]
                if body["by_launcher"]:
                    socket.send(encode("started", launch=body["name"], rank=body["ranks"][0]))
                else:  # as the leader of its group would
                    socket.send(encode("watch", key="/stop"))
                counts["start"] += 1
            elif body["kind"] == "abandon" and socket in ranks:
                report_exit(socket, -15)
            elif body["kind"] == "stop":
                counts["stop"] += 1
            elif body["kind"] == "quit":
                return
        for event, count in counts.items():
            if count:
                _note(event, count)
        if has_victim and trigger.exists():
            trigger.unlink()
            _note("kill", 1)
            report_exit(victim, -9)


def launch(arguments: list[str]) -> None:
    orders = [file for word in arguments if os.path.isfile(file := os.path.join(word, "agents.json"))]
    if not orders:
        time.sleep(0 if arguments == ["--version"] else 3600)  # the launch of ranks that only the agents pretend
        return
    order = json.loads(Path(orders[0]).read_text())
    contact, nodes = json.loads(Path(order["contact"]).read_text()), order["nodes"]
    parts = [nodes[first : first + AGENTS_PER_PROCESS] for first in range(0, len(nodes), AGENTS_PER_PROCESS)]
    for part in parts:
        multiprocessing.Process(target=_simulate, args=(contact, part, part is parts[-1])).start()


if __name__ == "__main__":
    launch(sys.argv[1:])
