"""`scale` steps, which predict a training's time and cost on many nodes from short runs on a few."""
