"""What runs inside a job: the supervisor, the node agents, staging, and the step's software."""
