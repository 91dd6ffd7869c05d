"""Which epoch `early_stopping` takes for the best."""

import pytest

from hpcdl.errors import HpcdlError
from hpcdl.spec.train import EarlyStoppingSpec
from hpcdl.train.early_stopping import best_epoch


@pytest.mark.parametrize(
    ("keys", "values", "best"),
    [
        ({"metric": "val_loss"}, [3, 1, 1, 2], 2),
        ({"metric": "val_accuracy"}, [1, 3, 2], 2),
        ({"metric": "val_accuracy", "goal": "min"}, [1, 3, 2], 1),
        ({"metric": "loss", "min_delta": 1}, [3, 2.5, 1.9, 1], 3),
        ({"metric": "loss"}, [None, 2, None], 2),
        ({"metric": "loss"}, [None, None], 0),
    ],
)
def test_the_best_epoch(keys, values, best):
    assert best_epoch(EarlyStoppingSpec(**keys), [{keys["metric"]: value} for value in values]) == best


@pytest.mark.parametrize(("metric", "words"), [("val_loss", "it has no val split"), ("los", "did you mean 'loss'")])
def test_without_validation_a_misspelling_is_told_from_the_missing_split(metric, words):
    with pytest.raises(HpcdlError, match=words):
        best_epoch(EarlyStoppingSpec(metric=metric), [{"epoch": 1, "loss": 1.0}])


@pytest.mark.parametrize(("metric", "best"), [("loss", 3), ("val_loss", 1)])
def test_only_validation_is_compared_across_lengths_of_rollout(metric, best):
    history = [{metric: value, "rollout": steps} for value, steps in ((1, 1), (3, 4), (2, 4))]
    assert best_epoch(EarlyStoppingSpec(metric=metric), history) == best
