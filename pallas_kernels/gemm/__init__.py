"""One pipelined main loop. Every product on tensor cores is operand loaders and an epilogue on it."""
