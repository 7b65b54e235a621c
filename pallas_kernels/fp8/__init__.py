"""Products of 8-bit floats for training, and the passes that make their operands."""
