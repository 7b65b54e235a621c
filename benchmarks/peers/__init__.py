"""The other libraries' forms of each workload."""
