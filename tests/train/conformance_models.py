"""One model in each framework: 5, 300 and 2 units under Adam, with a moving mean that keeps 0.75 of itself.

Batch norm does not reach the output, which would otherwise depend on how the ranks share a batch.
"""


def in_numpy():
    from tests.numpy_framework import Adam, Network

    return Network([5, 300, 2], Adam(0.003), decay=0.75)


def in_keras():
    import keras
    from keras import layers

    x = keras.Input((5,))
    watched = x + 0 * layers.BatchNormalization(momentum=0.75, center=False, scale=False)(x)
    model = keras.Model(x, layers.Dense(2)(layers.Dense(300, "tanh")(watched)))
    model.compile(keras.optimizers.Adam(0.003, epsilon=1e-3), "mse")
    return model


def in_torch():
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(5, momentum=0.25, affine=False)
            self.layers = nn.Sequential(nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 2))

        def forward(self, x):
            return self.layers(x + 0 * self.norm(x))

    return Model()
