"""The order in which tests are handed to parallel workers: long ones first, so that the workers end together."""

import pytest

from tests.clusters import fixtures_of


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would go by the number of tests in a group


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=_place)


def _place(item):
    fixtures = fixtures_of(item)
    if item.get_closest_marker("slurm"):
        # The cluster has to start again whenever accounting or GPUs are turned on or off.
        return 0, ("slurm_with_accounting" in fixtures) + 2 * ("slurm_with_gpus" in fixtures)
    if "little_memory" in fixtures:
        # Kills for memory are counted for the whole machine, so a `kill -9` in a test beside it would look like one.
        # While the other worker starts the cluster, there is none.
        return 1, False
    return 2 if item.get_closest_marker("slow") else 3, not item.get_closest_marker("xdist_group")
