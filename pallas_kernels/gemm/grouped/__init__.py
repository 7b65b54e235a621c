"""Grouped GEMMs over ragged groups of rows."""
