"""What the supervisor does with groups when nodes are lost, which one machine cannot show. Its launches are mocks."""

from types import SimpleNamespace

import pytest

from hpcdl.steps.async_groups import AsyncGroups
from hpcdl.steps.commands import Command, Exit
from hpcdl.steps.ranks import Relaunch
from hpcdl.store.atomic import read_record, write_record
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE, INCARNATION_VARIABLE, ClusterSpec, MembershipStatus
from hpcdl.train.param_server.membership import Membership
from tests.train.launches import supervisor


class Pretence:
    """A job and its launches. Group 0 loses n1 at once, and all end well a few looks later."""

    def __init__(self, folder, sizes, node_of_rank, changes, *, warned=False, shared_out=False):
        self.cluster = ClusterSpec(folder / "cluster", sizes, shared=supervisor() / folder)
        self.layout, self.data_is_shared_out = folder / "layout.json", shared_out
        self.node_of_rank, self._changes, self.warned = node_of_rank, changes, warned
        self.started, self.recovered, self._looks = [], [], 0
        self.cluster.create()
        groups = [sorted({node_of_rank[rank] for rank in self.cluster.ranks_of(group)}) for group in range(len(sizes))]
        write_record(self.layout, {"groups": groups})

    def run(self, servers_node):
        async_groups = AsyncGroups(self, self.cluster, self, Command([], ""), self.layout)
        return async_groups.run({"server": self._running(None)}, {servers_node}, self._look)

    def _look(self):
        self._looks += 1

    def _running(self, failure):
        return SimpleNamespace(exit=lambda: failure or (Exit(0) if self._looks > 2 else None), abandon=lambda: None)

    def start(self, command, ranks):
        group, incarnation = int(command.env[GROUP_VARIABLE]), int(command.env[INCARNATION_VARIABLE])
        self.started.append((group, incarnation, self.node_of_rank[ranks.start]))
        return self._running(Exit(1, lost=("n1",)) if (group, incarnation) == (0, 0) else None)

    def move(self, spares):
        self.node_of_rank = [spares.get(node, node) for node in self.node_of_rank]

    def incarnations(self):
        """As a coordinator would hear of them."""
        lost = ClusterSpec.read(self.cluster.folder).lost_groups()
        return [lost.get(group, 0) for group in range(self.cluster.groups)]

    def raise_if_ended_with_job(self, exit):
        pass

    def recover(self, exit, subject):
        self.recovered.append((subject, self.incarnations()))
        return self._changes


def test_all_groups_of_a_lost_node_move_to_its_spare(tmp_path):
    job = Pretence(tmp_path, [1, 1, 2], ["n1", "n1", "n2", "n2"], {"n1": "n3"})
    assert job.run("n2")[0].ok
    assert job.started[3:] == [(0, 1, "n3"), (1, 1, "n3")]
    assert job.recovered == [("the training (group 0)", [1, 0, 0])] and job.incarnations() == [1, 1, 0]
    assert read_record(job.layout)["groups"] == [["n3"], ["n3"], ["n2"]]


def test_without_a_spare_the_rest_go_on_without_the_nodes_group(tmp_path):
    job = Pretence(tmp_path, [1, 1], ["n1", "n2"], {"n1": None})
    assert job.run("n2") == (Exit(0), "the training (group 1)")
    assert job.started[2:] == [] and read_record(job.layout)["groups"] == [[], ["n2"]]


@pytest.mark.parametrize(("sizes", "spare", "servers_node"), [([2, 1], None, "n3"), ([1, 2], "n4", "n1")])
def test_half_a_group_or_a_lost_servers_node_makes_all_begin_again(tmp_path, sizes, spare, servers_node):
    job = Pretence(tmp_path, sizes, ["n1", "n2", "n3"], {"n1": spare})
    with pytest.raises(Relaunch):
        job.run(servers_node)
    assert len(job.recovered) == 1 and job.started[2:] == []


def test_all_begin_again_when_no_group_is_left_that_knows_the_state(tmp_path):
    job = Pretence(tmp_path, [1], ["n1"], {"n1": "n2"})
    job.cluster.write_status(MembershipStatus([], None, deserted=True))
    with pytest.raises(Relaunch):
        job.run("n3")


def test_near_the_time_limit_the_others_are_left_to_save(tmp_path):
    job = Pretence(tmp_path, [1, 1], ["n1", "n2"], {}, warned=True)
    assert job.run("n2")[0].ok
    assert job.recovered == job.started[2:] == [] and job.incarnations() == [1, 0]


def test_a_group_that_is_lost_three_times_before_its_first_round_is_given_up(tmp_path, caplog):
    job = Pretence(tmp_path, [1, 1], ["n1", "n2"], {})
    membership = Membership(job.cluster)
    membership.hear(0, ends_a_round=True)
    for incarnation in range(1, 5):
        membership.lose(0, incarnation)
        assert membership.status().idle_incarnations == {"0": incarnation - 1}
    job.cluster.write_status(membership.status())
    assert job.run("n2") == (Exit(0), "the training (group 1)")
    assert "group 0, on n1, was lost 3 times in a row" in caplog.text


def test_no_group_is_left_out_if_no_other_has_its_data(tmp_path):
    with pytest.raises(Relaunch):
        Pretence(tmp_path, [1, 1], ["n1", "n2"], {"n1": None}, shared_out=True).run("n2")
