"""Runs a suite's cases, and records and reports their figures."""
