"""The contract of every op, checked for each entry of `table.OPS` on each route."""
