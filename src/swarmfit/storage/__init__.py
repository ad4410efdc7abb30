"""The run directory and its files: manifests, results, checkpoints, models and migrations."""
