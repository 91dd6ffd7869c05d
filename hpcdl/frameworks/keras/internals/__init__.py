"""All the private API of Keras and TensorFlow that a pipeline needs. `guard.check` tries it before a training."""
