"""Which nodes are struck off, with a launcher that fails as a whole if one node is dead."""

import random

import pytest

from hpcdl.job.node_health import NodeHealth

NODES = [f"n{number}" for number in range(300)]


def node_health(dead, listed=None):
    return NodeHealth(lambda: listed, lambda nodes: set() if dead & set(nodes) else set(nodes))


@pytest.mark.parametrize("dead", [set(), {"n7"}, set(NODES[32:64]), set(random.Random(0).sample(NODES, 40))])
def test_exactly_the_dead_are_found(dead):
    assert set(node_health(dead).missing(NODES, "witness")) == dead


@pytest.mark.parametrize("count", [1, 8, 300])
def test_a_launcher_that_fails_everywhere_costs_no_node(count):
    assert node_health({*NODES, "witness"}).missing(NODES[:count], "witness") == ()


def test_the_scheduler_is_believed_without_asking():
    assert node_health(set(), listed=NODES[1:]).missing(NODES, None) == ("n0",)
