"""What groups send to a server, and how servers and relays make one push out of several."""

import bisect
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hpcdl.train.param_server.batch_dispatcher import Index
from hpcdl.train.param_server.rpc import Listener, Malformed, Message, RequestFields

Rule = Literal["optimizer", "decay", "add", "blend", "elastic"]
"""What a server does with the mean m of a push, to its values x:

optimizer  m is a gradient for the model's optimizer
decay      x ← d·x + m, with a fixed d for each value
add        x ← x + share·m
blend      x ← x + share·(m - x)
elastic    the same, but the answer is x as it was before
"""


class WeightPiece(RequestFields):
    """A range of the items of a flattened weight."""

    name: str
    start: Index
    stop: Index


class Span(RequestFields):
    """One array on a server, which holds consecutive pieces of the model's weights."""

    rule: Rule
    dtype: Literal["float32", "float64"]
    pieces: list[WeightPiece]

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


class ServerSetup(RequestFields):
    """Tells a server which spans it holds."""

    server: Index
    spans: list[Span]


class Pull(RequestFields):
    """A request for a server's values."""

    server: Index


class Push(Pull):
    """An update for a server's values, from one group or merged from several."""

    groups: Annotated[list[Index], Field(min_length=1)]
    """The groups that it comes from."""
    together: Index
    """The groups that take part in the round, as in `Turn.together`."""
    weight: Annotated[float, Field(ge=0)]
    """Its weight in a mean with other pushes. In lockstep, a group without samples in a round pushes with 0."""
    share: Annotated[float, Field(gt=0, le=1.001)]
    unused: list[str] = Field(default=[])
    """Weights that had no gradient, and that the optimizer must therefore leave as they are."""


class MembershipUpdate(RequestFields):
    """What has changed since the coordinator's last update. The answer names the `silent` that wait for a round."""

    lost: list[Annotated[list[Index], Field(min_length=2, max_length=2)]] = Field(default=[])
    """The groups that are lost, each with the incarnation of its next launch."""
    admitted: list[Index] = Field(default=[])
    silent: list[Index] = Field(default=[])

    def enforce(self, listener: Listener) -> None:
        if any(group >= len(listener.incarnations) for group, _ in self.lost):
            raise Malformed("it names a group that is unknown here")
        for group, incarnation in self.lost:
            listener.incarnations[group] = incarnation


def check_arrays(arrays: Sequence[np.ndarray], spans: Sequence[Span]) -> None:
    if [array.size for array in arrays] != [span.size for span in spans]:
        raise Malformed("its arrays do not have the sizes of this server's weights")
    if any(array.dtype.name not in (span.dtype, "bfloat16") for array, span in zip(arrays, spans, strict=True)):
        raise Malformed("its arrays do not have the types of this server's weights")


class PendingPushes:
    """The pushes for one server that wait to be merged."""

    def __init__(self, groups: Sequence[int]) -> None:
        self._served, self._in_order = set(groups), sorted(groups)
        self.spans: Sequence[Span] = ()
        self._absent: set[int] = set()
        """The lost groups, for which no round waits."""
        self._awaited: set[int] = set()
        """The groups of a round in lockstep that have yet to push."""
        self._pushes: list[tuple[Push, Message]] = []
        self.heard: set[int] = set()

    def add(self, push: Push, message: Message) -> None:
        check_arrays(message.arrays, self.spans)
        groups = set(push.groups)
        if len(groups) < len(push.groups) or not groups <= self._served or groups & self.heard:
            raise Malformed("it speaks for a group that is unknown here, or that has pushed already")
        if not push.weight and not push.together:
            raise Malformed("it has no weight")
        if groups <= self._absent:
            raise Malformed("it speaks only for groups that were given up")
        if 0 < push.together <= max(groups) or (self._pushes and push.together != self._pushes[0][0].together):
            raise Malformed("it belongs to another round")
        if not self._pushes:
            self._awaited = set(self._in_order[: bisect.bisect_left(self._in_order, push.together)]) - self._absent
        self._pushes.append((push, message))
        self.heard |= groups
        self._awaited -= groups

    def follow(self, update: MembershipUpdate) -> None:
        """Applies a change of membership. Groups are admitted only between rounds."""
        lost = {group for group, _ in update.lost}
        self._absent.difference_update(update.admitted)
        self._absent |= lost
        self._awaited -= lost

    @property
    def is_complete(self) -> bool:
        return bool(self._pushes) and not self._awaited

    def take(self) -> tuple[Push, Sequence[np.ndarray], list[bytes]]:
        """Merges the pushes. Returns the result, its arrays, and the senders that wait for the answer.

        The order in which they arrived does not change a bit of it.
        """
        pushes = sorted(self._pushes, key=lambda entry: entry[0].groups)
        self._pushes, self.heard = [], set()
        senders = [message.sender for _, message in pushes]
        if len(pushes) == 1:
            return pushes[0][0], pushes[0][1].arrays, senders
        weight = sum(push.weight for push, _ in pushes)
        means = [np.zeros(span.size, span.dtype) for span in self.spans]
        for push, message in pushes if weight else ():
            for mean, array in zip(means, message.arrays, strict=True):
                mean += array.astype(mean.dtype, copy=False) * (push.weight / weight)
        groups = [group for push, _ in pushes for group in push.groups]
        share = sum(push.share for push, _ in pushes)
        unused = sorted(set.intersection(*(set(push.unused) for push, _ in pushes)))
        merged = {"groups": groups, "weight": weight, "share": share, "unused": unused}
        return pushes[0][0].model_copy(update=merged), means, senders
