import pytest

from tests.rollout.series import make_dataset


@pytest.fixture(scope="session")
def series(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("series"))
