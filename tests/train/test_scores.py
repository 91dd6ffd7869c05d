import numpy as np
import pytest

from hpcdl.train.predict import scores
from hpcdl.train.predict.summary import log_results

BINARY, THREE = np.array([[0.9], [0.9], [0.1], [0.1]]), np.eye(3)[[1, 1, 0, 0]]


def with_rows_of(value):
    return np.array([[0, 1, 0], [0, 0, 1], [value] * 3, [value] * 3])


@pytest.mark.parametrize(
    ("predicted", "truth", "rule"),
    [
        (BINARY, np.array([1, 0, -1, -1]), 0.5),
        (BINARY, np.array([1, 0, np.nan, np.nan]), 0.5),
        (THREE, np.array([1, 2, -1, -1]), "argmax"),
        *((THREE, with_rows_of(value), "argmax") for value in (np.nan, -1, 0)),
    ],
)
def test_samples_without_a_label_stay_out_of_the_accuracy(predicted, truth, rule):
    assert scores.tally(predicted, truth, rule) == {"labels": 2, "right": 1}


def test_labels_may_be_booleans():
    assert scores.errors(scores.tally(BINARY, np.array([True, False, False, False]), 0.5)) == {"accuracy": 0.75}
    assert scores.errors(scores.tally(THREE, np.eye(3, dtype=bool)[[1, 2, 0, 0]], "argmax")) == {"accuracy": 0.75}


def test_the_line_for_status_has_the_errors_of_a_single_split():
    errors = {"mass": {"rmse": 0.25, "mae": 0.1}, "kind": {"accuracy": 0.75}, "lost": {"rmse": None}, "unscored": {}}
    results = {"samples": 8, "errors": errors, "splits": {"test": {}}}
    assert log_results(results) == "8 samples predicted; RMSE of mass 0.25; accuracy of kind 0.75"
    assert log_results(results | {"splits": {"train": {}, "test": {}}}) == "8 samples predicted"
