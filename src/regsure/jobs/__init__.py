"""The public functions as jobs, which the command and the scene run by name."""
