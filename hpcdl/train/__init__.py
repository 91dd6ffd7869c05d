"""Training and prediction on ranks, for any framework."""
