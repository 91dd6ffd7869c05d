"""How often the same work may be tried again within one job."""

import threading

from hpcdl.steps.commands import Exit

MOST_TRIES = 3
"""The accidents in a row, with no progress between them, after which a launch, a task or a step is given up."""


class RetryBudget:
    """Counts the accidents of each subject, such as a training, an item or a trial, since it last got further."""

    def __init__(self) -> None:
        self._accounts: dict[object, tuple[int, tuple[int, ...]]] = {}
        self._lock = threading.Lock()

    def spend(self, subject: object, exit: Exit, progress: tuple[int, ...] = ()) -> int:
        """Counts an accident, and returns how many there have been in a row.

        The count starts again when any number of `progress` is higher than ever. A lost node is free, as nodes run out.
        """
        if exit.lost:
            return 0
        with self._lock:
            tries, furthest = self._accounts.get(subject, (0, progress))
            best = tuple(map(max, furthest, progress))
            tries = 1 if best != furthest else tries + 1
            self._accounts[subject] = tries, best
        return tries
