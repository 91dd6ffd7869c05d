"""Runs a trained model: over a dataset on the ranks of a `predict` step, or in the caller's own process."""

from hpcdl.train.predict.prediction import Prediction

__all__ = ["Prediction"]
