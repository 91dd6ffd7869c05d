"""What differs between machines: schedulers, launchers, queues, containers, topology, cores and GPUs."""
