"""Times our ops beside their peers, in one run on one GPU: `python -m benchmarks --help`."""
