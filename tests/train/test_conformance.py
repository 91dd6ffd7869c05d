"""Every framework keeps the promises of conformance.py. One start of two ranks checks them all."""

import json

import pytest

from tests.train.conformance import CHECKS, KEYS
from tests.train.launches import HERE, mpi
from tests.training import ON_NUMPY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conformance")]


@pytest.fixture(scope="module", params=KEYS)
def problems(request, dataset, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp(request.param), ON_NUMPY if request.param == "numpy" else {}
    result = mpi(2, "-m", "mpi4py", HERE / "conformance.py", request.param, dataset, folder, **variables)
    assert result.returncode == 0, result.stdout
    return json.loads((folder / "problems.json").read_text())


@pytest.mark.parametrize("check", CHECKS)
def test_the_framework_conforms(problems, check):
    assert problems[check] == []
