"""The contestants of the `train_step` suite. Each is a program, and runs in a process of its own."""
