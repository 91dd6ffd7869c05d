"""The dispatching of batches, for any order in which groups finish their rounds."""

from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdl.train.param_server.batch_dispatcher import Dispatcher, SyncInterval
from hpcdl.train.param_server.own_data_dispatcher import OwnDataDispatcher


def play(groups, sync_interval, choose, pause_after=None):
    """Each group's rounds, and how far they say that the interval got. Checks every lead as seen from outside."""
    dispatcher, rounds, finished, reached = (
        Dispatcher(range(groups), sync_interval),
        [[] for _ in range(groups)],
        [0] * groups,
        [],
    )
    free, working, asked = list(range(groups)), set(), 0
    while free:
        group = free.pop(choose(len(free)))
        finished[group] += group in working
        working.discard(group)
        asked += 1
        if asked == pause_after:
            dispatcher.pause()
        for released, turn in dispatcher.ask(group).items():
            if not turn.batches:
                reached.append(turn.batches.start)
                continue
            assert turn.lead == finished[released] - min(finished)
            assert sync_interval.max_lead is None or turn.lead <= sync_interval.max_lead
            rounds[released].append(list(turn.batches))
            free.append(released)
            working.add(released)
    return rounds, reached


@settings(max_examples=400)
@given(
    groups=st.integers(1, 6),
    ends=st.tuples(st.integers(0, 10), st.integers(1, 60), st.integers(1, 60)),
    period=st.integers(1, 5),
    bound=st.none() | st.integers(0, 3),
    pause_after=st.none() | st.integers(1, 30),
    random=st.randoms(use_true_random=False),
)
def test_each_batch_is_dispatched_once_and_nobody_is_left_waiting(groups, ends, period, bound, pause_after, random):
    start, pause_at, end = ends[0], ends[0] + ends[1], ends[0] + ends[2]
    sync_interval = SyncInterval(number=0, start=start, pause_at=pause_at, end=end, period=period, max_lead=bound)
    rounds, reached = play(groups, sync_interval, random.randrange, pause_after)
    assert reached == [reached[0]] * groups
    assert sorted(batch for own in rounds for batches in own for batch in batches) == list(range(start, reached[0]))
    assert all(len(batches) <= period for own in rounds for batches in own)
    assert reached[0] <= end and (pause_after or reached[0] >= min(pause_at, end))


def test_a_quick_group_takes_the_round_that_a_slow_one_was_promised():
    dispatcher = Dispatcher([0, 1], SyncInterval(number=0, start=0, pause_at=3, end=3, period=1, max_lead=None))
    slow = dispatcher.ask(0)[0]
    assert (list(slow.batches), slow.likely_next) == ([0], 1)
    assert [list(dispatcher.ask(1)[1].batches) for _ in range(2)] == [[2], [1]]
    assert dispatcher.ask(1) == {}
    assert [list(turn.batches) for turn in dispatcher.ask(0).values()] == [[], []]


@settings(max_examples=400)
@given(
    groups=st.integers(2, 6),
    end=st.integers(1, 60),
    period=st.integers(1, 5),
    bound=st.none() | st.integers(0, 3),
    random=st.randoms(use_true_random=False),
)
def test_each_batch_is_finished_once_whichever_groups_are_lost(groups, end, period, bound, random):
    dispatcher = Dispatcher(
        range(groups), SyncInterval(number=0, start=0, pause_at=end, end=end, period=period, max_lead=bound)
    )
    present, free, finished, dismissed = set(range(groups)), dict.fromkeys(range(groups), ()), [], set()
    while free:
        if len(present) > 1 and random.random() < 0.1:
            present.remove(lost := random.choice(sorted(present)))
            free.pop(lost, None)
            dispatcher.lose(lost)
            turns = dispatcher.dispatch()
        else:
            finished += free.pop(group := random.choice(sorted(free)))
            turns = dispatcher.ask(group)
        working = {group: turn for group, turn in turns.items() if turn.batches}
        for turn in working.values() if bound == 0 else ():
            assert {group for group in present if group < turn.together} == working.keys()
            assert turn.peers == len(working)
        free |= {group: turn.batches for group, turn in working.items()}
        dismissed |= turns.keys() - working.keys()
    assert sorted(finished) == list(range(end))
    assert dismissed == present


@settings(max_examples=400)
@given(
    groups=st.integers(2, 5),
    end=st.integers(1, 40),
    period=st.integers(1, 4),
    bound=st.none() | st.integers(0, 2),
    random=st.randoms(use_true_random=False),
)
def test_each_group_finishes_each_of_its_own_batches_once_through_losses_and_pauses(groups, end, period, bound, random):
    each, start, finished = -(-end // groups), 0, [[] for _ in range(groups)]
    for _ in range(1000):
        keys = {"start": start, "pause_at": start + random.randint(1, 40), "end": end, "own_batches": each}
        sync_interval = SyncInterval(number=0, period=period, max_lead=bound, **keys)
        dispatcher = OwnDataDispatcher(range(groups), sync_interval, list(map(len, finished)))
        present, free, reached = set(range(groups)), dict.fromkeys(range(groups), ()), {}
        while len(reached) < len(present):
            if not free:
                assert dispatcher.awaits_absent and all(len(finished[group]) == each for group in present)
                dispatcher.begin_again(present := set(range(groups)))
                free = dict.fromkeys(present, ())
            if (chance := random.randrange(20)) == 19 and len(present) > 1:
                present.remove(lost := random.choice(sorted(present)))
                free.pop(lost, None)
                dispatcher.lose(lost)
                turns = dispatcher.dispatch()
            elif chance == 18:
                turns = dispatcher.empty_rounds(present)
            else:
                if chance == 17:
                    dispatcher.pause()
                group = random.choice(sorted(free))
                finished[group] += [batch for batch in free.pop(group) if batch < each]
                turns = dispatcher.ask(group)
            for turn in turns.values():
                assert bound is None or turn.lead <= bound
                assert not turn.together or turns.keys() == present
            free |= {group: turn.batches for group, turn in turns.items() if turn.batches}
            reached |= {group: turn.batches.start for group, turn in turns.items() if not turn.batches}
        (start,) = set(reached.values())
        assert dispatcher.finished == list(map(len, finished))
        if start == end:
            break
        assert start == min(sum(dispatcher.finished), end - 1)
    assert finished == [list(range(each))] * groups
