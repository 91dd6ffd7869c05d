"""Many trainings side by side in one job: the trials of a search, or the members of an ensemble."""
