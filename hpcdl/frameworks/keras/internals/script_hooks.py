"""The private places at which a script's Keras is patched, each as an owner and a name for `wrap`."""

from typing import Any

from hpcdl.frameworks.keras.backend import keras, tf

EPOCH_START = keras.src.trainers.epoch_iterator.EpochIterator, "_enumerate_iterator"
OPTIMIZER_APPLY = keras.src.optimizers.base_optimizer.BaseOptimizer, "apply"
LAYER_BUILD = keras.Layer, "_maybe_build"
CHECKPOINT_WRITE = tf.train.Checkpoint, "_write"
STRATEGY_SCOPE = tf.distribute.Strategy.__mro__[-2], "scope"


def is_default_strategy(strategy: Any) -> bool:
    return type(strategy).__name__ in ("_DefaultDistributionStrategy", "_DefaultDistributionStrategyV1")
