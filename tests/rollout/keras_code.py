import keras
from keras import layers, ops

from tests.rollout.series import GRID, HIDDEN, first_weights


def squares(y_true, y_pred):
    return ops.square(y_pred - y_true)


def mean_squares(y_true, y_pred):
    return ops.mean(squares(y_true, y_pred), axis=-1)


class Unweighted(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(squares(y_true, y_pred))


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(squares(y, y_pred))


def build(shapes, rate, dropout=0.0, loss="mse", metric=None, own_loss=False):
    past, sun = keras.Input(shapes["past"]), keras.Input(shapes["sun"])
    hidden = layers.Dense(HIDDEN, "tanh")(layers.Concatenate()([layers.Flatten()(past), sun]))
    output = layers.Dense(2 * GRID[0] * GRID[1])(layers.Dropout(dropout)(hidden))
    model = (OwnLoss if own_loss else keras.Model)([past, sun], layers.Reshape((*GRID, 2))(output))
    model.set_weights(first_weights())
    metrics = [keras.metrics.MeanAbsoluteError("mae"), keras.metrics.RootMeanSquaredError("rmse")]
    metrics += {None: [], "unweighted": [Unweighted("plain")], "by point": [mean_squares]}[metric]
    model.compile(keras.optimizers.SGD(rate), globals().get(loss, loss), metrics=metrics)
    return model
