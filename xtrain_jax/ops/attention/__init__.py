"""Attention over a sequence, and of one new token over a KV cache."""
