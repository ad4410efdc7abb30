"""The clustering estimators."""

from copy import deepcopy
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from swarmfit import cluster
from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.cluster.base import Clustering
from swarmfit.cluster.streams import is_batch_iterable, requires_blocks
from swarmfit.cluster.validation import require_unmasked, to_feature_matrix
from swarmfit.compute.thread_pool import CPU
from swarmfit.data.table import Schema
from swarmfit.errors import InputError, require_count
from swarmfit.sklearn.parameters import (
    Device,
    RandomState,
    drop_none_values,
    resolve_device,
    resolve_seed,
)
from swarmfit.sklearn.validation import validate_sample_weight, validate_table


class _ClusteringEstimator(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator
):
    """Wraps a `Clustering` module. A parameter that is `None` takes the module's default."""

    _module_class: ClassVar[type[Clustering]]
    _schema: Schema | None = None  # The encoding of a DataFrame's text columns.
    metric = "euclidean"
    device: Device = "cpu"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | None = None,
        metric: str = "euclidean",
        random_state: RandomState = None,
        device: Device = "cpu",
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.metric = max_iter, tol, metric
        self.random_state, self.device = random_state, device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows, and keep the best of `n_init` trials.

        `X` may be an iterable of batches. There is then no `labels_`.
        """
        module = self._create_module()
        if is_batch_iterable(X):
            for name in "labels_", "feature_names_in_", "_schema":
                self.__dict__.pop(name, None)
            self.n_features_in_ = module.fit(X, sample_weight).centers.shape[2]
            return self._store_module(module)
        X = self._validate_features(X, reset=True)
        if len(X) == 1 and self.n_clusters != 1:
            raise InputError(f"n_clusters must be 1 for n_samples=1; got {self.n_clusters!r}")
        is_large = requires_blocks(X, self.metric == "cosine", sample_weight is not None)
        x = X if is_large else to_feature_matrix(X, module.centers.device)
        module.fit(x, validate_sample_weight(sample_weight, X))
        self.labels_ = module.predict(x).numpy(force=True)
        return self._store_module(module)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centers with one batch, whose labels become `labels_`."""
        is_first = not hasattr(self, "module_")
        X = self._validate_features(X, reset=is_first)
        if is_first and len(X) == 1 and self.n_clusters != 1:
            raise InputError(f"n_clusters must be 1 for n_samples=1; got {self.n_clusters!r}")
        module = self._create_module() if is_first else self._get_module()
        x = to_feature_matrix(X, resolve_device(self.device))
        module = module if x.is_cpu else module.to(x.device)
        module.partial_fit(x, validate_sample_weight(sample_weight, X))
        self.labels_ = module.predict(x).numpy(force=True)
        return self._store_module(module)

    def predict(self, X: Any) -> np.ndarray:
        """Return the index of the nearest center, (rows,)."""
        X = self._validate_features(X)
        return self._get_module().predict(X).numpy()

    def transform(self, X: Any) -> np.ndarray:
        """Return the distances to the centers, (rows, clusters)."""
        X = self._validate_features(X)
        return self._get_module().distances(X).numpy()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative sum of squared distances to the nearest centers, or of 1 - cos."""
        X = self._validate_features(X)
        distances = self._get_module().distances(X).amin(1).double().numpy()
        errors = distances if self.metric == "cosine" else distances**2
        weights = validate_sample_weight(sample_weight, X)
        return -float(errors.sum() if weights is None else errors @ weights)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _create_module(self) -> Clustering:
        trial_count: Any = self.n_init
        if trial_count == "auto":  # As in scikit-learn, only random initialization is repeated.
            trial_count = 10 if isinstance(self.init, str) and self.init == "random" else 1
        require_count("n_init", trial_count)
        settings = {name: value for name, value in self.get_params().items() if name != "n_init"}
        seed = resolve_seed(settings.pop("random_state"))
        device = resolve_device(settings.pop("device"))
        module = self._module_class(n_trials=trial_count, seed=seed, **drop_none_values(**settings))
        return module if device == CPU else module.to(device)

    def _store_module(self, module: Clustering) -> Self:
        self.module_ = module if module.centers.is_cpu else module.cpu()
        best_trial = self.module_.best_trial
        self.cluster_centers_ = self.module_.centers[best_trial].numpy()
        self.inertia_ = float(self.module_.objective[best_trial])
        self.n_iter_ = int(self.module_.iterations[best_trial])
        return self

    def _get_module(self) -> Clustering:
        """Return a module whose best centers are `cluster_centers_`, which users may assign."""
        module = self.module_
        if np.array_equal(self.cluster_centers_, module.centers[module.best_trial].numpy()):
            return module
        dtypes = [np.float64, np.float32]
        array = check_array(self.cluster_centers_, dtype=dtypes, input_name="cluster_centers_")
        centers, module = to_feature_matrix(array, CPU), deepcopy(module)
        module.centers = (normalize_rows(centers) if module.metric == "cosine" else centers)[None]
        module.objective, module.n_clusters = module.objective[:1], len(centers)
        module.iterations, module.cluster_weights = module.iterations[:1], None
        return module

    def _validate_features(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        require_unmasked("X", X)
        if requires_blocks(X, self.metric == "cosine", is_weighted=True):  # It stays unconverted.
            if reset:
                self._schema = None
            return validate_data(self, X, reset=reset, skip_check_array=True)
        # The module detects NaN during a pass that it needs anyway.
        dtypes = [np.float64, np.float32]
        return validate_table(self, X, reset=reset, dtype=dtypes, ensure_all_finite=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class KMeans(_ClusteringEstimator):
    """`swarmfit.KMeans` as an estimator."""

    _module_class = cluster.KMeans


class FuzzyCMeans(_ClusteringEstimator):
    """`swarmfit.FuzzyCMeans` as an estimator. Its `inertia_` is the fuzzy objective."""

    _module_class = cluster.FuzzyCMeans

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float | str = "auto",
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | None = None,
        metric: str = "euclidean",
        random_state: RandomState = None,
        device: Device = "cpu",
    ) -> None:
        super().__init__(
            n_clusters,
            init=init,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            metric=metric,
            random_state=random_state,
            device=device,
        )
        self.m = m

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the memberships, (rows, clusters)."""
        X = self._validate_features(X)
        return self._get_module().memberships(X).numpy()  # type: ignore[operator]


class PSOKMeans(_ClusteringEstimator):
    """`swarmfit.PSOKMeans` as an estimator."""

    _module_class = cluster.PSOKMeans

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        particles: int | None = None,
        swarm_iterations: int | None = None,
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | None = None,
        metric: str = "euclidean",
        random_state: RandomState = None,
        device: Device = "cpu",
    ) -> None:
        super().__init__(
            n_clusters,
            init=init,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            metric=metric,
            random_state=random_state,
            device=device,
        )
        self.particles, self.swarm_iterations = particles, swarm_iterations
