"""Reads rows of a table by index, and adds to them in a fixed order."""
