"""GEMMs with int4 or int8 weights."""
