"""Batches as a `tf.data.Dataset`."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from hpcdl.data.collate import with_added_shapes
from hpcdl.data.feed import Augment

if TYPE_CHECKING:
    from hpcdl.data.dataset import Batch, Dataset

_BYTES_PER_CROSSING = 4 << 20


def as_tf_dataset(ds: "Dataset", batch_size: int, seed: int | None, epoch: int, augment: Augment | None) -> Any:
    # Crossing into TensorFlow has a fixed cost, so small batches cross together and are cut apart there.
    size = batch_size * sum(map(ds.sample_bytes, ds.shapes))
    group = batch_size * (1 if augment or ds.ragged else max(1, _BYTES_PER_CROSSING // max(1, size)))

    def batches(passes: int) -> Iterator["Batch"]:
        return ds.batches(group, seed=seed, epoch=epoch + passes, augment=augment)

    # From a real batch, because `augment` may change shapes and types.
    example, shapes, signature = next(batches(0)), with_added_shapes(ds.shapes, "pad"), {}
    for name, array in example.items():
        free = 1 + (None in shapes[name])
        signature[name] = tf.TensorSpec((*[None] * free, *array.shape[free:]), array.dtype)
    passes = itertools.count()
    dataset = tf.data.Dataset.from_generator(lambda: batches(next(passes)), output_signature=signature)
    dataset = dataset.rebatch(batch_size) if group > batch_size else dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(-(-len(ds) // batch_size))).prefetch(1)
