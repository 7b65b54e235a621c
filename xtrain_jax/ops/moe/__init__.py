"""`moe` and `grouped_matmul`."""
