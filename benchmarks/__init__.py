"""Times our ops beside their peers, in one run on one card: `python -m benchmarks --help`."""
