"""The commands of `xtrain`, one a file."""
