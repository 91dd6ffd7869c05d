"""Finds the nodes that are gone. A scheduler may take minutes to notice, so they are also asked directly."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

_PARALLEL_CHECKS = 16


class NodeHealth:
    def __init__(
        self, listed: Callable[[], Sequence[str] | None], answering: Callable[[Sequence[str]], set[str]]
    ) -> None:
        """`listed` gives the nodes that the scheduler still counts to the job, or None if it does not answer."""
        self._listed, self._answering = listed, answering
        self._lock = threading.Lock()
        self.lost: frozenset[str] = frozenset()

    def missing(self, nodes: Sequence[str], witness: str | None) -> tuple[str, ...]:
        """Checks the nodes, and returns those that are gone.

        `witness` is another node. If that is silent too, it is the launcher that fails, and no node counts as lost.
        """
        with self._lock:
            self._mark_unlisted_as_lost(nodes)
            if self.lost.isdisjoint(nodes):
                self._probe(nodes, witness)
        return tuple(node for node in nodes if node in self.lost)

    def _mark_unlisted_as_lost(self, nodes: Sequence[str]) -> None:
        if listed := self._listed():
            self.lost |= set(nodes) - set(listed)

    def _probe(self, nodes: Sequence[str], witness: str | None) -> None:
        """Marks the nodes that do not answer. One dead node can fail a whole launch, so it asks ever smaller parts."""
        parts = _silent_parts(nodes, self._answering(nodes))
        if parts:
            self._mark_unlisted_as_lost(nodes)
        if not self.lost.isdisjoint(nodes):
            return
        with ThreadPoolExecutor(_PARALLEL_CHECKS + 1) as threads:
            while parts:
                control = threads.submit(self._answering, [witness]) if witness else None
                answers = list(zip(parts, threads.map(self._answering, parts), strict=True))
                heard = [node for _, present in answers for node in present]
                if not heard and not (control and control.result()):
                    return
                witness = heard[0] if heard else witness
                self.lost |= {part[0] for part, present in answers if len(part) == 1 and not present}
                parts = [one for part, present in answers if len(part) > 1 for one in _silent_parts(part, present)]


def _silent_parts(nodes: Sequence[str], present: set[str]) -> list[list[str]]:
    """The silent nodes, cut into runs of neighbours, since a rack fails as one."""
    silent = [node for node in nodes if node not in present]
    size = math.ceil(len(silent) / _PARALLEL_CHECKS) or 1
    return [silent[start : start + size] for start in range(0, len(silent), size)]
