"""Changes Keras as a later release might, and prints what the self-tests say of each change."""

import json
from contextlib import nullcontext
from unittest import mock

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.internals import guard, layers
from hpcdl.spec.train import TrainSpec

reduce = keras.src.losses.loss.reduce_weighted_values


def reduced_unseen(loss, true, predicted, weights=None):
    mask = layers.get_mask(predicted)
    return reduce(loss.call(true, predicted), sample_weight=weights, mask=mask, reduction=loss.reduction)


def assigned_unseen(variable, value):
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value)


CHANGES = {
    "nothing": nullcontext(),
    "losses go round the patch": mock.patch.object(keras.Loss, "__call__", reduced_unseen),
    "writes go round the patch": mock.patch.object(keras.Variable, "_direct_assign", assigned_unseen),
    "the rate is read another way": mock.patch.object(keras.Optimizer, "learning_rate", 1.0),
    "a method is gone": mock.patch.object(keras.Model, "_compute_loss", property(lambda model: model.gone)),
}
spec = TrainSpec.model_validate({"data": "data", "model": "model.py:build", "inputs": "x", "larc": True})
refusals = {name: {} for name in CHANGES}
for name, change in CHANGES.items():
    for kind, check in {"train": lambda: guard.check_training(spec), "script": guard.check_script}.items():
        guard._check.cache_clear()
        try:
            with change:
                check()
        except HpcdlError as error:
            refusals[name][kind] = str(error)
print(json.dumps(refusals))
