"""Fitted scikit-learn estimators behind the interface of an ensemble of networks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.data.preprocess import Target

MIN_PROBABILITY = 1e-15


class EstimatorEnsemble:
    """One estimator for each trial, fitted on preprocessed features and on the raw target.

    Args:
        class_count: 0 for regression.
        target: For regression, a linear scaling from the target's units to a network's outputs.
    """

    is_feed_forward = False

    def __init__(self, estimators: list[Any], class_count: int, target: Target | None) -> None:
        self.estimators, self.class_count, self.target = estimators, class_count, target

    def __call__(self, x: Tensor) -> Tensor:
        """Map features, (trials, rows, features), to outputs, (trials, outputs, rows)."""
        trials = zip(self.estimators, x.numpy(force=True), strict=True)
        outputs = torch.from_numpy(np.stack([self._predict(*trial) for trial in trials]))
        outputs = outputs.to(x.device)
        return (outputs if self.target is None else self.target(outputs)).mT.float()

    def _predict(self, estimator: Any, x: np.ndarray) -> np.ndarray:
        """Return the logits or the predicted targets, (rows, outputs)."""
        if not self.class_count:
            return np.asarray(estimator.predict(x), np.float64).reshape(-1, 1)
        if hasattr(estimator, "predict_proba"):
            scores = np.log(estimator.predict_proba(x).clip(MIN_PROBABILITY))
        elif hasattr(estimator, "decision_function"):
            scores = estimator.decision_function(x)
            scores = np.c_[np.zeros(len(x)), scores] if scores.ndim == 1 else scores
        else:
            is_predicted = estimator.predict(x)[:, None] == estimator.classes_
            scores = np.where(is_predicted, 0, np.log(MIN_PROBABILITY))
        # A class that the training rows lack ranks last.
        floor = scores.min(1, keepdims=True) + np.log(MIN_PROBABILITY)
        logits = np.repeat(floor.astype(np.float64), self.class_count, 1)
        logits[:, estimator.classes_] = scores
        return logits
