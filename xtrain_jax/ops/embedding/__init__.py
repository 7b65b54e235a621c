"""`embed` and `rows_add`."""
