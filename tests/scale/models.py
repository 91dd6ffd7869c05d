"""Linear maps that start at zero and stay there, so that their gradient noise scale can be worked out exactly."""


def numpy_map(shapes, rate=0.0):
    from tests.numpy_framework import Network, Sgd

    network = Network([*shapes["x"], *shapes["y"]], Sgd(rate))
    network.write({"weights/kernel0": 0 * network.values["weights/kernel0"]})
    return network


def torch_map(shapes):
    import torch

    layer = torch.nn.Linear(*shapes["x"], *shapes["y"])
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return torch.nn.Sequential(layer)


def keras_map(shapes):
    import keras

    model = keras.Sequential([keras.Input(shapes["x"]), keras.layers.Dense(*shapes["y"], kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model
