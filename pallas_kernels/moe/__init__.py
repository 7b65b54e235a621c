"""A mixture of experts, for training and for decoding."""
