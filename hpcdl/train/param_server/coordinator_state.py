"""What the coordinator keeps, so that nothing is lost with a group: the chief's state, and the rounds' sums."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.train.param_server.batch_dispatcher import Dispatcher, Index, SyncInterval
from hpcdl.train.param_server.own_data_dispatcher import OwnDataDispatcher
from hpcdl.train.param_server.rpc import Malformed, RequestFields

NO_TALLY = {"samples": 0, "rounds": 0, "staleness": 0, "lead": 0}


def add_tally(total: dict[str, int], tally: dict[str, int]) -> None:
    for key, value in tally.items():
        total[key] = max(total[key], value) if key == "lead" else total[key] + value


def add_sums(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds two sets of metric sums. A metric that one of them lacks counts as zero there."""
    return {**first, **{name: first.get(name, 0.0) + value for name, value in second.items()}}


class IntervalTotals:
    """The dispatcher and the totals of one sync interval.

    A round is added by the message that ends it, so each batch counts exactly once.
    """

    def __init__(
        self, groups: int, members: Iterable[int], sync_interval: SyncInterval, finished: Sequence[int] = ()
    ) -> None:
        """`finished` are each group's own batches that earlier sync intervals of the epoch have done."""
        self.dispatcher = (
            OwnDataDispatcher(members, sync_interval, finished or [0] * groups)
            if sync_interval.own_batches
            else Dispatcher(members, sync_interval)
        )
        self.scalar_overrides: dict[str, float] = {}
        self._tallies = [dict(NO_TALLY) for _ in range(groups)]
        self._metrics: dict[int, dict[str, np.ndarray]] = {}
        self._began = time.perf_counter()
        self._seconds = 0.0

    def enter(self, group: int, tally: dict[str, int], metrics: Mapping[str, np.ndarray]) -> None:
        """Adds a group's round, if it had one. `metrics` is what the round has added to the metrics' sums."""
        known = next(iter(self._metrics.values()), {})
        if tally.keys() - NO_TALLY.keys() or any(known.get(n, a).shape != a.shape for n, a in metrics.items()):
            raise Malformed("its sums do not fit those of the other rounds")
        add_tally(self._tallies[group], tally)
        if tally:
            self._metrics[group] = add_sums(self._metrics.get(group, {}), metrics)
            self._seconds = time.perf_counter() - self._began

    def summary(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        sums: dict[str, np.ndarray] = {}
        for group in sorted(self._metrics):
            sums = add_sums(sums, self._metrics[group])
        finished = self.dispatcher.finished if isinstance(self.dispatcher, OwnDataDispatcher) else []
        return {"tallies": self._tallies, "seconds": self._seconds, "own_batches": finished}, sums


class Snapshot(RequestFields):
    """The chief's state, as it sends it to the coordinator."""

    sync_interval: Index
    """The number of the sync interval that comes next."""
    admits: bool
    """Whether groups may join at this point."""
    state: dict[str, Any]
    first_line: Index
    lines: list[Any]
    """The lines of the history from `first_line` on."""


class ChiefState:
    """The last state that the chief has sent, and the values that its callbacks have overwritten since."""

    def __init__(self, snapshot: Snapshot, arrays: Mapping[str, np.ndarray], earlier: "ChiefState | None") -> None:
        self.sync_interval, self.state, self._arrays = snapshot.sync_interval, snapshot.state, arrays
        self._history: list[Any] = (earlier._history[: snapshot.first_line] if earlier else []) + snapshot.lines
        self._overwritten: dict[str, np.ndarray] = {}

    @property
    def own_batches(self) -> list[int]:
        return list(self.state["loop"]["own_batches"])

    def note(self, values: Mapping[str, np.ndarray]) -> None:
        self._overwritten = {**values, **self._overwritten}

    def handover(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The fields and the arrays of the chief's `Handover`."""
        fields = {"sync_interval": self.sync_interval, "state": self.state, "history": self._history}
        return fields | {"overwritten": list(self._overwritten)}, {**self._overwritten, **self._arrays}

    def handover_for_others(self) -> dict[str, Any]:
        """The fields of the other groups' `Handover`.

        It lacks the figures for each group, which only the chief uses, and whose sending would be quadratic in the
        groups.
        """
        history = [{key: value for key, value in line.items() if key != "group_samples"} for line in self._history]
        state = self.state | {"loop": self.state["loop"] | {"groups": [], "own_batches": []}}
        return self.handover()[0] | {"state": state, "history": history}
