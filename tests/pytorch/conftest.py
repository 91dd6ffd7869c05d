from tests.train.conftest import dataset, make_dataset, source, unvalidated  # noqa: F401
