"""Which tests are collected, and the order in which parallel workers get them: long ones first, to end together."""

import re
from pathlib import Path

import pytest

from tests.clusters import fixtures_of, wait_until

_LAST_ALONE = pytest.StashKey[pytest.Item]()


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would go by the number of tests in a group


def pytest_ignore_collect(collection_path, config):
    """`make quick` does not import the files that have only slow tests, since some of them load a framework."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return bool(re.search(r"^pytestmark = \[?pytest\.mark\.slow\b", collection_path.read_text(), re.M)) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=_place)
        for item in filter(_runs_alone, items):
            config.stash[_LAST_ALONE] = item


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The workers start no other test until those that must run alone have ended."""
    last = item.config.stash.get(_LAST_ALONE, None)
    if last is None:
        return (yield)
    ended = Path(item.config.option.basetemp).with_name("alone-ended")  # beside the workers' own folders
    if not _runs_alone(item):
        wait_until(ended.exists, "the tests that run alone", 700)
    try:
        return (yield)
    finally:
        if item is last:
            ended.touch()


def _runs_alone(item):
    """Kills for memory are counted for the whole machine, so a `kill -9` in a test beside one would look like one."""
    return "little_memory" in item.fixturenames


def _place(item):
    fixtures = fixtures_of(item)
    if _runs_alone(item):
        return 0, False
    if item.get_closest_marker("slurm"):
        # The cluster has to start again whenever accounting or GPUs are turned on or off.
        return 1, ("slurm_with_accounting" in fixtures) + 2 * ("slurm_with_gpus" in fixtures)
    return 2 if item.get_closest_marker("slow") else 3, not item.get_closest_marker("xdist_group")
