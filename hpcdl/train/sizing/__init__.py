"""What the ranks of a `scale` step measure: the time of a training step, and the gradient noise scale."""
