"""The function that replaces a model's `train_function` or `test_function` in a script."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import xxhash

from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.internals import guard
from hpcdl.frameworks.keras.internals.layers import all_layers
from hpcdl.frameworks.keras.script import equivalence_check
from hpcdl.frameworks.keras.script.batches import ScriptBatch, ScriptShare
from hpcdl.frameworks.keras.script.exchange import Exchange
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.sharing import SharedPass, StepVariables, counters_of
from hpcdl.frameworks.keras.state import TrainingState, seed_of_rank


class StepFunction:
    """Runs a model's own step on this rank's share of each batch."""

    def __init__(self, model: Any, known: StepVariables, exchange: Exchange, ranks: Ranks, *, training: bool) -> None:
        self.model, self.training = model, training
        self._known, self._exchange, self._ranks = known, exchange, ranks
        self._code = model.train_step if training else model.test_step
        self._function: Callable[[Any], Any] | None = None
        self._metrics: Iterable[Any] = ()
        self.has_run = False

    def prepare(self, batch: ScriptBatch, all_metrics: Iterable[Any]) -> None:
        """Checks and traces the step before its first batch.

        Afterwards all variables exist, with the leader's values.
        """
        if self._function:
            return
        model, ranks = self.model, self._ranks
        self._metrics = all_metrics
        guard.check_script()
        if any(getattr(layer, "stateful", False) for layer in all_layers(model)) and ranks.size > 1:
            ranks.refuse("a stateful layer keeps a row for each sample of the whole batch")
        if self.training and batch.rows < ranks.size:
            ranks.warn(
                f"a batch of {batch.rows} leaves some of the {ranks.size} ranks idle; the ranks share each batch"
            )
        self._agree_on_adapted_layers()
        is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        if is_eager:
            with equivalence_check.restoring():
                self._perform(self._share(batch), True)
        elif ranks.size > 1 and not equivalence_check.is_all_keras(model):
            self._build(batch)
        if ranks.size > 1 and not equivalence_check.is_all_keras(model):
            self.state().broadcast(self.state().shared)
            equivalence_check.EquivalenceCheck(self._perform, model, self._known, ranks).check(batch)
        self._function = self._pass if is_eager else tf.function(self._trace, autograph=False, reduce_retracing=True)
        getattr(self._function, "get_concrete_function", id)(self._share(batch).data)
        self.state().start()
        if is_eager and not ranks.leads:
            tf.random.set_seed(self._own_seed(tf.compat.v1.random.get_seed(0)[0]))

    def run(self, batch: ScriptBatch) -> Any:
        assert self._function
        share = self._share(batch)
        self._exchange.begin(share, counters_of(self._known.metrics.values() if self.has_run else self._metrics))
        self.has_run = True
        return self._function(share.data)

    def state(self) -> TrainingState:
        """The step's variables. The metrics are equal on all ranks here, and so count among the other variables."""
        model = self.model
        optimizer = model.optimizer if self.training and model.optimizer else SimpleNamespace(variables=[])
        parts = SimpleNamespace(metrics_variables=[], weights=model.weights, optimizer=optimizer, variables=[])
        used = self._known.used.values() if self.training else ()
        generators = [variable for variable in model.variables if "seed_generator_state" in variable.name]
        return TrainingState(parts, [*generators, *used], self._ranks.group)

    def _agree_on_adapted_layers(self) -> None:
        """Makes adapted layers equal on all ranks, or refuses.

        They keep what they have learned outside their variables.
        """
        layers = all_layers(self.model)
        words = [layer.get_vocabulary() for layer in layers if hasattr(layer, "get_vocabulary")]
        if not self._ranks.meet("comparing vocabularies", xxhash.xxh3_64_intdigest(repr(words).encode())).alike:
            self._ranks.refuse("the model's vocabulary differs between the ranks; sort it, or seed what it comes from")
        for layer in layers:
            if isinstance(layer, keras.layers.Normalization) and layer.weights:
                for weight in layer.weights:
                    weight.assign(self._ranks.group.broadcast(weight.numpy()))
                layer.finalize_state()

    def _build(self, batch: ScriptBatch) -> None:
        try:
            with equivalence_check.restoring():
                self._perform(batch.share(0, min(batch.rows, 2), min(batch.rows, 2)), True)
        except Exception:
            return  # the equivalence check meets the same, and says so

    def _share(self, batch: ScriptBatch) -> ScriptShare:
        # The leader's is the largest, so that it has one whenever any rank has.
        own = self._ranks.group.slices(batch.rows)[-1 - self._ranks.group.rank]
        return batch.share(batch.rows - own.stop, batch.rows - own.start, batch.rows)

    def _perform(self, share: ScriptShare, alone: bool) -> tuple[SharedPass, Any]:
        self._exchange.begin(share, counters_of(self._metrics), alone=alone)
        done = SharedPass(self._exchange, self._known, training=self.training, updates=False)
        return done, done.run(self._code, share.data)

    def _trace(self, data: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        graph.seed = self._own_seed(graph.seed)
        # jit_compile would refuse the sums over ranks. In this scope XLA takes what lies between them.
        with tf.xla.experimental.jit_scope() if self.model.jit_compile else nullcontext():
            return self._pass(data)

    def _pass(self, data: Any) -> Any:
        done = SharedPass(self._exchange, self._known, training=self.training)
        logs = done.run(self._code, data)
        if done.updates_unsummed:
            self._ranks.refuse("its train_step gives an optimizer gradients that are not from GradientTape.gradient")
        return logs

    def _own_seed(self, seed: int | None) -> int | None:
        """A different seed for each rank, so that the shares do not all get the same noise."""
        return None if seed is None else seed_of_rank(seed, self._ranks.group.rank)
