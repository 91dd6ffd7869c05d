"""The kinds of step. Each says what identifies a step, what it needs of a job, and what the job is to run."""
