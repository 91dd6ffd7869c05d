"""The order of a stage's passes: one forward, one backward (Narayanan et al. 2021)."""

from typing import NamedTuple


class Pass(NamedTuple):
    """The forward or the backward pass of one micro-batch."""

    forward: bool
    microbatch: int


def one_forward_one_backward(stage: int, stages: int, microbatches: int) -> list[Pass]:
    """The passes of one stage in a step, in order.

    A stage sends a pass's result while it waits for the next pass's input, and goes on when both are through. That
    cannot deadlock even if no message is ever buffered: two neighbours that both send are both receiving too.
    """
    ahead = min(stages - 1 - stage, microbatches)
    order = [Pass(True, number) for number in range(ahead)]
    for number in range(microbatches):
        order += [Pass(True, number + ahead)] if number + ahead < microbatches else []
        order.append(Pass(False, number))
    return order
