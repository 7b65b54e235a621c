"""Attention: forward, backward and decode."""
