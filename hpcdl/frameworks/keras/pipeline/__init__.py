"""Pipelined model parallelism: the model's graph is cut into stages, and each rank holds one of them."""
