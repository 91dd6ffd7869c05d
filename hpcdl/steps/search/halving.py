"""Asynchronous successive halving (Li et al. 2020), in the form that stops a trial instead of pausing it.

Optuna's pruner has the same rule, but keeps the reports in its own storage and cannot take one back.
"""

from collections.abc import Iterable

from hpcdl.spec.search import BaseSearch
from hpcdl.steps.search.trial_store import Trial


def cost(spec: BaseSearch, value: float) -> float:
    """The value with its sign set so that less is better."""
    return -value if spec.goal == "max" else value


def goes_on(spec: BaseSearch, rung: int, value: float, others: Iterable[Trial]) -> bool:
    """Whether `value` is among the best 1/factor of those that have reached the rung, or is the best so far."""
    assert spec.halving
    rivals = [other for other in others if len(other.curve) >= rung]
    # One that has diverged or crashed since can no longer win, so it keeps nobody out.
    values = [other.curve[rung - 1] for other in rivals if other.state in ("running", "complete", "pruned")]
    better = sum(other is not None and cost(spec, other) < cost(spec, value) for other in values)
    return better < max(1, (len(rivals) + 1) // spec.halving.factor)
