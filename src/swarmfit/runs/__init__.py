"""Execution of a run: config resolution, process launch, training, checkpoints and outputs."""
