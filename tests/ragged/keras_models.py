import keras


def deep_set(shapes, masks=True):
    x, mask = keras.Input(shapes["x"], name="x"), keras.Input(shapes["x_mask"], name="x_mask")
    hidden = keras.layers.Dense(8, activation="tanh")(x)
    pooled = keras.ops.sum(hidden * (mask if masks else mask * 0 + 1)[..., None], axis=1) / 50
    widths = {"force": (hidden, 2), "holes": (hidden, 2), "kind": (hidden, 3), "energy": (pooled, 1)}
    bias = keras.initializers.Constant(0.1)
    hidden = {
        name: keras.layers.Dense(width, bias_initializer=bias, name=name)(own) for name, (own, width) in widths.items()
    }
    model = keras.Model({"x": x, "x_mask": mask}, hidden)
    kind = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    losses = {"force": "mse", "holes": "mae", "kind": kind, "energy": "mse"}
    model.compile(keras.optimizers.SGD(0.05, 0.9), losses, metrics={"force": ["mae"], "kind": ["accuracy"]})
    return model
