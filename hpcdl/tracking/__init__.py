"""Sends a run's metrics to MLflow, TensorBoard and Weights & Biases, from the login node."""
