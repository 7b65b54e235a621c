"""Gathers of rows, and their repeatable scatter-add."""
