"""The messages between a job's supervisor and its other processes, and the values that they share through it."""
