"""Estimates the gradient noise scale, tr(Σ) / |G|² (the "simple noise scale" of McCandlish et al. 2018).

G is the gradient of the whole training split, and Σ the covariance of single samples' gradients. Both follow from the
dot products of several batches' gradients at the same weights.
"""

import math
from collections.abc import Iterable

import numpy as np

from hpcdl.train.learner import Learner
from hpcdl.train.sizing.records import INTERVAL_IN_ERRORS

_SKETCH_LENGTH = 2**16
FEWEST_BATCHES = 4


class GradientSketcher:
    """Shortens gradients by a count sketch, which keeps their dot products to about 0.5% of their lengths' product."""

    def __init__(self, learner: Learner) -> None:
        variables, self._group = learner.variables, learner.variables.group
        self._names = [weight.name for weight in learner.weights if weight.decay is None and weight.size]
        self._flat = learner.flat_weights([[weight] for weight in learner.weights if weight.name in self._names])
        shapes = variables.shapes()
        self._counted = {name for name in self._names if self._group.leads or variables.is_sharded(name, shapes[name])}

    def sketch(self) -> np.ndarray:
        """Sketches the gradient of the latest `backward`. All ranks call it, in place of the learner's `step`."""
        gradients, unused = self._flat.gradients()
        counted, total = self._counted.difference(unused), np.zeros(_SKETCH_LENGTH)
        for number, (name, gradient) in enumerate(zip(self._names, gradients, strict=True)):
            rng = np.random.default_rng([number, self._group.rank])
            for start in range(0, gradient.size if name in counted else 0, _SKETCH_LENGTH):
                piece = gradient[start : start + _SKETCH_LENGTH]
                signs = np.unpackbits(np.frombuffer(rng.bytes(-(-piece.size // 8)), np.uint8), count=piece.size)
                first = rng.integers(_SKETCH_LENGTH - piece.size + 1)
                total[first : first + piece.size] += np.where(signs, piece, -piece)
        return self._group.sum(total)


def noise_scale(gradients: Iterable[np.ndarray], batch_size: int, samples: int) -> tuple[float, float, float]:
    """The estimate, and the ends of a 90% interval, from batches that share none of the split's `samples`.

    None of the three is more than `samples`, since a batch cannot be.
    """
    stacked = np.stack(list(gradients))
    products, count = stacked @ stacked.T, len(stacked)
    squares = np.diag(products)
    across = products.sum(axis=1) - squares

    def moments(square_sum: np.ndarray, across_sum: np.ndarray, batches: int) -> tuple[np.ndarray, np.ndarray]:
        """tr(Σ) and |G|², both without bias. Batches that share no sample are slightly anticorrelated."""
        mean_across = across_sum / (batches * (batches - 1))
        variance = batch_size * (square_sum / batches - mean_across)
        return np.maximum(variance, 1e-300), mean_across + variance / samples

    # The inverse is estimated, as |G|² is the uncertain part and may come out as zero or less. The jackknife leaves
    # out one batch at a time.
    variance, signal = moments(squares.sum(), across.sum(), count)
    variances, signals = moments(squares.sum() - squares, across.sum() - 2 * across, count - 1)
    inverse = float(np.minimum(signal, 1e6 * variance) / variance)
    inverses = np.minimum(signals, 1e6 * variances) / variances
    margin = INTERVAL_IN_ERRORS * math.sqrt(count - 1) * float(inverses.std())
    estimate, low, high = (1 / max(value, 1 / samples) for value in (inverse, inverse + margin, inverse - margin))
    return estimate, low, high
