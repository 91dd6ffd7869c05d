"""All the private API of Keras and TensorFlow that hpcdl uses. `guard` tries it before a training."""
