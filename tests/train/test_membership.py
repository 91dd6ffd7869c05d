"""When the coordinator takes a group's silence for a hang, by a clock that the tests move."""

from types import SimpleNamespace

import pytest

from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.membership import Membership
from hpcdl.train.watchdog import Silence, Watchdog


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("hpcdl.train.watchdog.time", clock)
    return clock


def working(folder, groups, **limits):
    membership = Membership(ClusterSpec(folder, [1] * groups, **limits))
    for group in range(groups):
        membership.hear(group, ends_a_round=True)
        membership.excuse([group])
    return membership


def wait(clock, membership, seconds):
    for _ in range(seconds):
        clock.now += 1
        silent = membership.too_silent()
    return silent


def test_a_suspension_is_no_silence_and_a_first_round_has_the_time_of_a_start(tmp_path, clock):
    membership = Membership(ClusterSpec(tmp_path, [1, 1], hang_timeout=20, start_timeout=100))
    membership.hear(0, ends_a_round=True)
    membership.excuse([0])
    clock.now = 10_000
    assert [set(wait(clock, membership, seconds)) for seconds in (1, 30, 89)] == [set(), {0}, {0, 1}]
    assert membership.new_status().someone_starts and not membership.new_status()
    membership.mark_overdue(membership.too_silent())
    assert not membership.new_status().someone_starts and not membership.too_silent()


def test_a_loss_excuses_the_members_but_not_a_group_on_its_way_back(tmp_path, clock):
    membership = working(tmp_path, 3, hang_timeout=20, start_timeout=30)
    membership.lose(1, 1)
    assert not wait(clock, membership, 15)
    membership.lose(2, 1)
    assert wait(clock, membership, 16) == {1: 31}
    assert wait(clock, membership, 5) == {0: 21, 1: 36}


def test_groups_that_hang_together_double_the_limit_once(tmp_path, clock):
    membership = working(tmp_path, 9, start_timeout=10_000)
    assert not wait(clock, membership, 600)
    membership.mark_overdue({group: seconds for group, seconds in wait(clock, membership, 1).items() if group})
    for group in range(1, 9):
        membership.lose(group, 1)
    assert not wait(clock, membership, 1202) and wait(clock, membership, 1) == {0: 1203}


def test_the_limit_follows_the_slowest_step_unless_the_step_sets_one():
    automatic, fixed = Watchdog(None, 100), Watchdog(20, 100)
    for watchdog in (automatic, fixed):
        watchdog.note_step(90)
    assert (automatic.limit("working"), fixed.limit("working")[0]) == ((900, "hang_timeout of the step"), 20)
    assert (fixed.limit("compiling"), fixed.limit("saving")) == ((100, "start_timeout of the site"), (3600, ""))


def test_silence_ends_with_a_change(clock):
    silence, seen = Silence(), []
    for clock.now, value in [(1, "a"), (3, "a"), (1000, "a"), (1001, "b"), (1002, "b")]:
        seen.append(silence.look(value))
    assert seen == [0, 2, 7, 0, 1]
