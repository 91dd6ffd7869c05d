from tests.rollout.conftest import series  # noqa: F401
from tests.train.conftest import dataset, make_dataset, source, unvalidated  # noqa: F401
