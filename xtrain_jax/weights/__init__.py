"""What may stand for a matrix."""
