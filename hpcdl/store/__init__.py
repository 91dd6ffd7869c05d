"""The run directory: its paths, records, hashes and leases."""
