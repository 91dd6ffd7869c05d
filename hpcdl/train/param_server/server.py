"""A parameter server: it owns some spans of the weights, and answers each push with their new values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.faults import fault_point
from hpcdl.train.framework import ShardOptimizer
from hpcdl.train.param_server.batch_dispatcher import Index
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.pushes import MembershipUpdate, PendingPushes, Pull, Push, ServerSetup, Span, check_arrays
from hpcdl.train.param_server.rpc import Listener, Malformed, Message, RequestFields


class GetOptimizer(RequestFields):
    """A request for a server's pieces of the optimizer's variables."""

    only_settings: bool


class OfferOptimizer(RequestFields):
    """Asks a server which pieces of these variables it holds."""

    shapes: dict[str, list[Index]]


class Server:
    """The process of one parameter server."""

    def __init__(self, cluster: ClusterSpec, listener: Listener, optimizer: ShardOptimizer | None) -> None:
        self._listener, self._optimizer = listener, optimizer
        self._spans: list[Span] = []
        self._pending = PendingPushes(range(cluster.groups))
        self._values: list[np.ndarray] = []
        """The spans' values. They are replaced and never changed, since an answer may still be being sent from them."""
        self._decays: dict[int, np.ndarray] = {}
        self._updates = 0

    def serve(self) -> None:
        handlers = {"setup": self._setup, "put": self._put, "pull": self._pull, "push": self._push}
        handlers["membership"] = self._update_membership
        if self._optimizer:
            handlers |= {"get optimizer": self._get, "offer optimizer": self._offer, "put optimizer": self._set}
        self._listener.serve(handlers)

    def _setup(self, message: Message) -> None:
        setup = message.parse(ServerSetup)
        if not self._spans or setup.spans != self._spans:  # each new chief asks again
            self._take_on(setup, message.arrays)
        self._listener.reply(message.sender, {})

    def _take_on(self, setup: ServerSetup, decays: Sequence[np.ndarray]) -> None:
        if (
            self._spans
            or not setup.spans
            or any(piece.start >= piece.stop for span in setup.spans for piece in span.pieces)
        ):
            raise Malformed("a server is set up once, with some weights")
        decaying = [place for place, span in enumerate(setup.spans) if span.rule == "decay"]
        check_arrays(decays, [setup.spans[place] for place in decaying])
        if optimized := [span for span in setup.spans if span.rule == "optimizer"]:
            if not self._optimizer:
                raise Malformed("this server has no optimizer")
            self._optimizer.take_on(optimized)
        self._spans, self._decays = setup.spans, dict(zip(decaying, decays, strict=True))
        self._pending.spans = self._spans

    def _put(self, message: Message) -> None:
        message.parse(Pull)
        check_arrays(message.arrays, self._spans)
        self._values = self._widened(message.arrays)
        if self._optimizer and (optimized := self._optimized(self._values)):
            self._optimizer.assign(optimized)
        self._listener.reply(message.sender, {})

    def _pull(self, message: Message) -> None:
        message.parse(Pull)
        self._require_weights()
        self._listener.reply(message.sender, self._news(), self._values)

    def _push(self, message: Message) -> None:
        self._require_weights()
        self._pending.add(message.parse(Push), message)
        self._go_on()

    def _update_membership(self, message: Message) -> None:
        update = message.parse(MembershipUpdate)
        update.enforce(self._listener)
        self._pending.follow(update)
        self._go_on()
        self._listener.reply(message.sender, {"waiting": sorted(self._pending.heard.intersection(update.silent))})

    def _go_on(self) -> None:
        if not self._pending.is_complete:
            return
        push, means, senders = self._pending.take()
        if push.weight:
            fault_point("server.update", server=push.server, update=self._updates + 1)
            answer = self._update(self._widened(means), push)
            self._updates += 1
        else:
            answer = self._values
        news = self._news()
        for sender in senders:
            self._listener.reply(sender, news, answer)

    def _update(self, means: list[np.ndarray], push: Push) -> list[np.ndarray]:
        gradients = self._optimized(means)
        # A value that is still referred to would have to be copied before the optimizer could change it.
        before = [None if s.rule == "optimizer" else x for s, x in zip(self._spans, self._values, strict=True)]
        self._values = []
        stepped = iter(self._optimizer.apply(gradients, push.unused) if self._optimizer and gradients else ())
        answer = []
        for place, (span, old, mean) in enumerate(zip(self._spans, before, means, strict=True)):
            if old is None:
                new = next(stepped)
            elif span.rule == "decay":
                new = self._decays[place] * old + mean
            else:
                new = old + push.share * (mean if span.rule == "add" else mean - old)
            self._values.append(new)
            answer.append(old if old is not None and span.rule == "elastic" else new)
        return answer

    def _get(self, message: Message) -> None:
        assert self._optimizer
        state = self._optimizer.state(only_settings=message.parse(GetOptimizer).only_settings)
        places = {name: [start, shape] for name, (start, shape, _) in state.items()}
        self._listener.send(message.sender, Message("ok", places, named={name: p for name, (*_, p) in state.items()}))

    def _offer(self, message: Message) -> None:
        assert self._optimizer
        self._listener.reply(message.sender, self._optimizer.wanted(message.parse(OfferOptimizer).shapes))

    def _set(self, message: Message) -> None:
        assert self._optimizer
        message.parse(RequestFields)
        self._optimizer.load_state(message.named)
        self._listener.reply(message.sender, {})

    def _news(self) -> dict[str, Any]:
        return {"updates": self._updates, "scalars": self._optimizer.scalars_for_groups() if self._optimizer else {}}

    def _widened(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [array.astype(span.dtype, copy=False) for array, span in zip(arrays, self._spans, strict=True)]

    def _optimized(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [array for array, span in zip(arrays, self._spans, strict=True) if span.rule == "optimizer"]

    def _require_weights(self) -> None:
        if not self._values:
            raise Malformed("this server has no weights yet")
