"""The classifier and the regressor, which train networks with PSO."""

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    RegressorMixin,
)
from sklearn.utils import check_consistent_length
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from swarmfit import models
from swarmfit.compute.thread_pool import CPU, split_into_blocks
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.data.preprocess import Preprocessor
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint
from swarmfit.data.table import Schema
from swarmfit.errors import InputError, require_count
from swarmfit.network.config import get_fixed_penalty
from swarmfit.network.decision_rule import predict_classes
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import resolve_loss
from swarmfit.network.training import PSOTrainer
from swarmfit.sklearn.parameters import (
    Device,
    RandomState,
    drop_none_values,
    resolve_device,
    resolve_seed,
)
from swarmfit.sklearn.validation import validate_sample_weight, validate_table
from swarmfit.swarm.loop import require_finite_loss

FEATURE_VALIDATION_OPTIONS = {"dtype": np.float64, "order": "C", "ensure_all_finite": "allow-nan"}


class _NetworkEstimator(BaseEstimator):
    """A parameter that is `None` takes the command line's default, which may depend on the data."""

    # Defaults for older pickles, which lack these attributes.
    rule: Any = None
    device: Device = "cpu"
    _decision: Tensor | None = None  # The cost matrix.
    _schema: Schema | None = None  # The encoding of a DataFrame's text columns.

    def __init__(
        self,
        hidden: Any = None,
        *,
        activation: str | None = None,
        loss: Any = "auto",
        rule: Any = None,
        particles: int | None = None,
        max_iter: int | None = None,
        penalty: float | str | None = None,
        pso: dict[str, Any] | None = None,
        n_init: int = 1,
        random_state: RandomState = None,
        device: Device = "cpu",
    ) -> None:
        self.hidden, self.activation, self.loss, self.rule = hidden, activation, loss, rule
        self.particles, self.max_iter, self.penalty, self.pso = particles, max_iter, penalty, pso
        self.n_init, self.random_state, self.device = n_init, random_state, device

    def _fit_networks(
        self,
        X: np.ndarray,
        y: Tensor,
        groups: Any,
        row_weights: np.ndarray | None,
        class_count: int = 0,
        class_weights: Tensor | None = None,
    ) -> None:
        require_count("n_init", self.n_init)
        is_used = np.ones(len(X), bool) if row_weights is None else row_weights > 0
        seed, row_mask = resolve_seed(self.random_state), np.tile(is_used, (self.n_init, 1))
        constraint = NO_CONSTRAINT
        if groups is not None:
            check_consistent_length(X, groups)
            constraint = SplitConstraint(
                "group", np.unique(groups, return_inverse=True)[1].astype(float)
            )
        device = resolve_device(self.device)
        subset = TrialSubset(torch.tensor(X, device=device), y.to(device), row_mask)
        training_set = TrainingSet(
            subset,
            class_count,
            loss=self.loss,
            indicators=self._schema.indicators if self._schema else None,
            split_constraint=constraint,
            seed=seed,
        )
        if class_weights is not None:
            training_set.class_weights = class_weights.to(device).expand(self.n_init, -1)
        if row_weights is not None:
            normalized = row_weights / row_weights[is_used].mean()
            training_set.row_weights = torch.tensor(normalized, dtype=torch.float32, device=device)
        loss = resolve_loss(self.loss, class_count, training_set.target)
        if row_weights is not None and not loss.name:
            raise InputError(f"sample_weight requires a built-in loss; got loss={self.loss!r}")
        overrides = (self.pso or {}) | drop_none_values(
            rule=self.rule, particles=self.particles, iterations=self.max_iter, penalty=self.penalty
        )
        architecture = drop_none_values(hidden=self.hidden, activation=self.activation)
        spec = {"_target_": "swarmfit.models.FeedForward", **architecture}
        ensemble = Ensemble(
            models.build_model(X.shape[1:], class_count or 1, seed, spec), self.n_init
        )
        trainer = PSOTrainer(ensemble.to(device), training_set, loss, overrides)
        config = trainer.config
        if config.patience:
            raise InputError(
                f"pso['patience'] is supported only on the command line; got {config.patience}. "
                "Lower max_iter instead"
            )
        trainer.select_hyperparameters()
        with trainer.objective.create_execution_scope():
            best_losses = trainer.run_iterations(config.iterations)
        require_finite_loss(best_losses)

        # A fitted estimator is on the CPU, so that it can be loaded on any machine.
        selected = {name: tensor.cpu() for name, tensor in trainer.selected_hyperparameters.items()}
        self._network = cast(models.FeedForward, ensemble.cpu().module)
        self._layers = ensemble.unflatten_weights(ensemble.weights.detach().double())
        self._inputs: Preprocessor = training_set.inputs.cpu()
        self._target = training_set.target and training_set.target.cpu()
        self._decision = selected.get("decision")
        fixed_penalty = get_fixed_penalty(config.penalty)
        fixed_penalties = torch.full((self.n_init,), fixed_penalty, dtype=torch.float64)
        self.penalty_ = selected.get("penalty", fixed_penalties).numpy()
        self.loss_, self.n_iter_ = float(best_losses.mean()), trainer.swarm.iteration

    def _predict_mean(self, X: Any, transform: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Average `transform` of the (trials, outputs, rows) over trials, to (rows, outputs)."""
        check_is_fitted(self)
        X = validate_table(self, X, reset=False, **FEATURE_VALIDATION_OPTIONS)
        trial_count, output_count, _ = self._layers[-1].shape
        row_bytes = 8 * trial_count * max(max(layer.shape[1:]) for layer in self._layers)
        means = np.empty((len(X), output_count))
        for row_slice in split_into_blocks(len(X), row_bytes, CPU):
            x = self._inputs(torch.tensor(X[row_slice])).mT
            outputs = self._network.forward_layers(self._layers, x)
            means[row_slice] = transform(outputs).mean(0).T.numpy()
        return means

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class PSOClassifier(ClassifierMixin, _NetworkEstimator):
    """The average of `n_init` networks trained with PSO. Features are imputed and standardized."""

    def __init__(
        self,
        hidden: Any = None,
        *,
        activation: str | None = None,
        loss: Any = "auto",
        rule: Any = None,
        class_weight: str | dict[Any, float] | None = None,
        particles: int | None = None,
        max_iter: int | None = None,
        penalty: float | str | None = None,
        pso: dict[str, Any] | None = None,
        n_init: int = 1,
        random_state: RandomState = None,
        device: Device = "cpu",
    ) -> None:
        super().__init__(
            hidden,
            activation=activation,
            loss=loss,
            rule=rule,
            particles=particles,
            max_iter=max_iter,
            penalty=penalty,
            pso=pso,
            n_init=n_init,
            random_state=random_state,
            device=device,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train the networks. Rows with equal `groups` values share a validation fold."""
        X, y = validate_table(self, X, y, reset=True, **FEATURE_VALIDATION_OPTIONS)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) == 1:
            raise InputError(f"y must have at least two classes; got one class, {self.classes_[0]}")
        weights = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        class_weights = torch.tensor(weights / weights[class_indices].mean())
        self._fit_networks(
            X,
            torch.tensor(class_indices),
            groups,
            validate_sample_weight(sample_weight, X),
            len(weights),
            class_weights,
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, (rows, classes), in the order of `classes_`."""
        return self._predict_mean(X, lambda outputs: outputs.softmax(1))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels, or with a cost matrix those of minimum expected cost."""
        probabilities = torch.from_numpy(self.predict_proba(X))
        class_indices = predict_classes(probabilities, self._decision).numpy()
        return self.classes_[class_indices]


class PSORegressor(RegressorMixin, _NetworkEstimator):
    """As `PSOClassifier`, for one continuous target, which is standardized too.

    With `loss="auto"`, counts and non-negative heavy-tailed targets get the Poisson loss.
    """

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train the networks. Rows with equal `groups` values share a validation fold."""
        X, y = validate_table(self, X, y, reset=True, y_numeric=True, **FEATURE_VALIDATION_OPTIONS)
        self._fit_networks(
            X, torch.tensor(y.astype(np.float64)), groups, validate_sample_weight(sample_weight, X)
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions, (rows,), in the units of the target."""
        check_is_fitted(self)
        assert self._target is not None
        return self._predict_mean(X, self._target.inverse_transform)[:, 0]
