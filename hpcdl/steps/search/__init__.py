"""The `search` step: trials of a training or of a command, side by side in one job."""
