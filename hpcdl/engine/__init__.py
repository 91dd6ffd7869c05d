"""Plans a run and moves it on, one turn at a time. It runs on the login node, and in a job as that starts and ends."""
