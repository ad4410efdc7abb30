"""Batches of networks with a trial axis, their losses, and their PSO and Adam trainers."""
