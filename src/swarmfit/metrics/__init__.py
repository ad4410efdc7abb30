"""Evaluation metrics, with one value per trial."""
