"""A real server, relay and coordinator, and what peers without the secret or malformed messages do to them."""

import json
import stat
import subprocess
import sys

import numpy as np
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from hpcdl.errors import HpcdlError
from hpcdl.train.param_server.cluster_spec import COORDINATOR, ClusterSpec
from hpcdl.train.param_server.rpc import Connection, Message, Speaker, password
from tests.clusters import wait_until
from tests.train.cluster_launches import cluster_launch

SETUP = Message(
    "setup",
    {"server": 0, "spans": [{"rule": "add", "dtype": "float32", "pieces": [{"name": "w", "start": 0, "stop": 4}]}]},
)
ONES = np.ones(4, "float32")
SYNC_INTERVAL = {"number": 0, "start": 0, "pause_at": 9, "end": 9, "period": 1, "max_lead": None}
NEXT = {"sync_interval": SYNC_INTERVAL, "pause": False, "scalar_overrides": {}, "tally": {}}


def push(array=ONES, **changes):
    return Message("push", {"server": 0, "groups": [0], "together": 0, "weight": 1.0, "share": 1.0} | changes, [array])


class Helpers:
    def __init__(self, folder):
        spec = {"data": "d", "model": "m.py:f", "inputs": "x", "strategy": "local_sgd", "relays": 1}
        cluster_launch(folder, spec, [1, 1, 1])
        self.cluster = ClusterSpec.read(folder / "cluster")
        command = [sys.executable, "-m", "hpcdl.train.param_server", folder / "task.json"]
        self.processes = [subprocess.Popen([*command, role, "0"]) for role in ("server", "relay")]
        self.lines = []

    def line(self, name, group=0, incarnation=0):
        self.lines.append(Connection(self.cluster, name, Speaker(group, incarnation)))
        self.lines[-1].patience = 60
        return self.lines[-1]

    def state(self):
        answer = self.line("relay 0").ask(Message("pull", {"server": 0}))
        return answer.fields["updates"], answer.arrays[0].tolist()

    def assert_untouched_and_working(self):
        assert self.state() == (0, [0] * 4)
        assert self.line("relay 0").ask(push()).arrays[0].tolist() == [1] * 4
        assert self.line(COORDINATOR).ask(Message("next", NEXT)).fields["turn"]["batches"] == [0, 1, 1]


@pytest.fixture
def helpers(tmp_path):
    helpers = Helpers(tmp_path)
    try:
        for name in ("server 0", "relay 0"):
            helpers.line(name).ask(SETUP)
        helpers.line("server 0").ask(Message("put", {"server": 0}, [0 * ONES]))
        yield helpers
    finally:
        for process in helpers.processes:
            process.kill()
            process.wait()
        for line in helpers.lines:
            line.close()


def test_they_listen_on_loopback_alone_and_the_secret_is_the_owners(helpers):
    for process in map(psutil.Process, (process.pid for process in helpers.processes)):
        assert {one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"} == {"127.0.0.1"}
        assert helpers.cluster.secret().decode() not in " ".join([*process.cmdline(), *process.environ().values()])
    assert stat.S_IMODE((helpers.cluster.folder / "secret").stat().st_mode) == 0o600


def test_a_peer_without_the_secret_is_turned_away(helpers):
    refusals = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_DISCONNECTED
    for name, request in (("server 0", push()), ("relay 0", push()), (COORDINATOR, Message("next", NEXT))):
        for guess in (None, b"", b"0" * 64, password(helpers.cluster, "server 1")):
            with zmq.Context.instance().socket(zmq.DEALER) as peer, peer.get_monitor_socket(refusals) as monitor:
                peer.linger = 0
                if guess is not None:
                    peer.plain_username, peer.plain_password = b"hpcdl", guess or b" "
                peer.connect(helpers.cluster.address(name))
                for message in (request, Message("quit", {})):
                    try:
                        peer.send_multipart(message.frames(), zmq.NOBLOCK)
                    except zmq.Again:
                        break  # turned away already
                assert monitor.poll(30_000) and recv_monitor_message(monitor)["event"] & refusals
                assert not peer.poll(0)
                peer.disable_monitor()
    helpers.assert_untouched_and_working()


def test_malformed_messages_are_refused(helpers):
    def header(**keys):
        return json.dumps({"kind": "push", "fields": push().fields, "types": ["float32"]} | keys).encode()

    anywhere = [[b""], [b"\xff\xfe"], [b"[]"], [b"[" * 100_000], [header()], [header(), b"abc"]]
    anywhere += [[header(**keys), ONES] for keys in ({"types": ["object"]}, {"kind": "x"}, {"kind": []}, {"fields": 1})]
    anywhere += [[header(speaker=speaker), ONES] for speaker in ([3, 0], [-1, 0], [0], ["0", 0], 7)]
    anywhere += [Message("quit", {"now": 1}).frames()]
    wrong = [{"groups": [3]}, {"groups": []}, {"groups": [0, 0]}, {"groups": [2], "together": 2}, {"weight": 0.0}]
    wrong += [{"share": float("nan")}, {"share": 9.0}, {"server": "0"}, {"more": 1}]
    other = {"server": 0, "spans": [SETUP.fields["spans"][0] | {"rule": "blend"}]}
    pushes = [
        Message("setup", other),
        Message("membership", {"lost": [[3, 1]]}),
        push(ONES[:3]),
        push(ONES.astype("int32")),
        *(push(**keys) for keys in wrong),
    ]
    unfit = ({"tally": {"x": 1}}, {"sync_interval": SYNC_INTERVAL | {"period": 0}}, {"pause": 1})
    turns = [Message("next", NEXT | keys) for keys in unfit]
    own = {"server 0": [*pushes, Message("put", {"server": 0}, [ONES[:2]])], "relay 0": [*pushes, push(server=1)]}
    own[COORDINATOR] = [*turns, Message("meet", {"way": "shout", "value": 1}), Message("assemble", {})]
    for name, messages in own.items():
        line = helpers.line(name)
        for frames in [*anywhere, *(message.frames(Speaker(0, 0)) for message in messages)]:
            line.socket.send_multipart(frames)
            assert json.loads(line.socket.recv_multipart()[0])["kind"] == "refused", (name, frames)
    helpers.assert_untouched_and_working()


def test_a_lockstep_round_is_one_update_weighted_by_samples_and_counts_a_group_once(helpers):
    first, second = helpers.line("relay 0"), helpers.line("relay 0")
    first.send(push(8 * ONES, together=2, weight=1.0, share=0.5))
    first.send(push(80 * ONES, together=2, weight=1.0, share=0.5))
    assert json.loads(first.socket.recv_multipart()[0])["kind"] == "refused"
    assert helpers.state() == (0, [0] * 4)
    second.send(push(4 * ONES, groups=[1], together=2, weight=3.0, share=0.5))
    assert [line.receive().arrays[0].tolist() for line in (first, second)] == [[5] * 4] * 2
    assert helpers.state() == (1, [5] * 4)


def test_a_round_ends_without_a_lost_group_and_its_old_launch_is_refused_everywhere(helpers):
    old = {name: helpers.line(name, group=1) for name in ("server 0", "relay 0", COORDINATOR)}
    survivor = helpers.line("relay 0")
    survivor.send(push(8 * ONES, together=2, share=0.5))
    assert helpers.state() == (0, [0] * 4)
    helpers.cluster.announce_losses({1: 1})
    assert survivor.receive().arrays[0].tolist() == [4] * 4
    # The coordinator answers only when it has told the servers.
    for name, request in ((COORDINATOR, Message("next", NEXT)), ("relay 0", push(groups=[1])), ("server 0", push())):
        with pytest.raises(HpcdlError, match="a launch of group 1 that was given up"):
            old[name].ask(request)
    with pytest.raises(HpcdlError, match="group 1 has not been let in"):
        helpers.line(COORDINATOR, group=1, incarnation=1).ask(Message("next", NEXT))
    assert helpers.state() == (1, [4] * 4)
    # The status goes by way of the supervisor, so it can arrive after the answers.
    wait_until(lambda: (status := helpers.cluster.status()) and status.members == [0, 2], "the status without group 1")
