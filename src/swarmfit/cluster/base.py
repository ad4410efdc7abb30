"""The base class of the clustering modules: hyperparameters, buffers, fitting and prediction."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import isfinite
from typing import Any, Self

import torch
from torch import Tensor, nn

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.backends.solver_state import History
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.cluster.assignment import compute_assignment
from swarmfit.cluster.coreset import get_coreset_size, sample_coreset
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.initialization import INIT_METHODS, seed_centers
from swarmfit.cluster.local_search import refine_centers
from swarmfit.cluster.online import OnlineState, StreamStep, prepare_block
from swarmfit.cluster.solver import UNMONITORED, FitResult, IterationCallback, Monitor, fit_centers
from swarmfit.cluster.streams import (
    Block,
    RowStream,
    is_batch_iterable,
    requires_blocks,
    split_into_row_blocks,
)
from swarmfit.cluster.validation import (
    TensorLike,
    is_all_finite,
    require_finite,
    to_feature_matrix,
    to_float_tensor,
)
from swarmfit.compute import devices
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.config.methods import METRICS
from swarmfit.errors import (
    InputError,
    SwarmfitWarning,
    require_choice,
    require_count,
    require_number,
)


class Clustering(nn.Module):
    """Independent trials of a centroid-based clustering algorithm.

    Args:
        n_clusters: The number of clusters.
        n_trials: The number of trials, each with a separate initialization.
        init: `"k-means++"`, `"random"` rows, or initial centres: (clusters, features) for all
            trials, or (trials, clusters, features).
        max_iter: The maximum number of iterations of a trial.
        tol: A trial stops once the squared shift of its centres is at most `tol` times the mean
            variance of the features.
        seed: Together with a trial's index, it determines that trial's initialization.
        first_trial: The index of the first trial, if these trials are part of a larger run.
        metric: `"euclidean"`, or `"cosine"` to cluster directions. Centres then have unit norm,
            and 1 - cos replaces the squared distance.

    Attributes:
        centers: (trials, clusters, features).
        objective: The value of the objective function at `centers`, (trials,).
        iterations: The iteration count of each trial, (trials,).
        cluster_weights: The weight that `partial_fit` gives earlier rows, (trials, clusters).
        history: The state at each of `record_iterations` that at least one trial reached. A trial
            that stopped earlier repeats its final centres and objective.
    """

    centers: Tensor
    objective: Tensor
    iterations: Tensor
    history: History | None = None
    cluster_weights: Tensor | None = None
    metric = "euclidean"
    _fitted_weight = 0.0  # The total weight of the rows of `fit`.

    def __init__(
        self,
        n_clusters: int = 8,
        n_trials: int = 1,
        init: str | TensorLike = "k-means++",
        max_iter: int = 300,
        tol: float = 1e-4,
        seed: int = 0,
        first_trial: int = 0,
        *,
        metric: str = "euclidean",
    ) -> None:
        super().__init__()
        require_count("n_clusters", n_clusters)
        require_count("n_trials", n_trials)
        require_count("max_iter", max_iter)
        require_number("tol", tol, minimum=0)
        require_count("seed", seed, minimum=0)
        require_count("first_trial", first_trial, minimum=0)
        if isinstance(init, str):
            require_choice("init", init, INIT_METHODS)
        require_choice("metric", metric, METRICS)
        self.n_clusters, self.n_trials, self.metric = int(n_clusters), int(n_trials), metric
        self.init = init if isinstance(init, str) else to_float_tensor("init", init).detach()
        self.max_iter, self.tol, self.seed, self.first_trial = max_iter, tol, seed, first_trial
        self.register_buffer("centers", torch.empty(0, n_clusters, 0))
        self.register_buffer("objective", torch.empty(0))
        self.register_buffer("iterations", torch.empty(0, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_prepare_state_load)

    def fit(
        self,
        x: TensorLike | Iterable[Any],
        sample_weight: TensorLike | None = None,
        *,
        ranks: Ranks = SINGLE_PROCESS,
        on_iteration: IterationCallback | None = None,
        record_iterations: Sequence[int] = (),
    ) -> Self:
        """Cluster `x`, (rows, features), on its device.

        Args:
            x: An array, or an iterable of batches such as a `DataLoader`. Each iteration reads all
                batches. An iterator is read once, as by `partial_fit`.
            sample_weight: The non-negative weight of each row, (rows,).
            ranks: The processes over which the rows are sharded. `x` is then this rank's shard.
            on_iteration: Called with the iteration number, from 1, the updated centres of all
                trials, and their objective under the partition that produced them.
            record_iterations: The iterations whose centres and objective are stored in `history`,
                in addition to the initial centres. Unlike `on_iteration`, it does not slow the fit.
        """
        output_device = x.device if isinstance(x, Tensor) else self.centers.device
        device, is_spherical = devices.get_float64_device(output_device), self.metric == "cosine"
        if sample_weight is not None:
            sample_weight = to_float_tensor("sample_weight", sample_weight, device).detach()
        stream, blocks = None, iter(list[Block]())
        if is_batch_iterable(x) or (
            ranks.size == 1 and requires_blocks(x, is_spherical, sample_weight is not None)
        ):
            if ranks.size > 1:
                raise InputError("With ranks, x must be this rank's array; got an iterable")
            stream = RowStream(x, sample_weight, device, get_coreset_size(self.n_clusters))
            blocks = stream.iterate_after_sample(self.seed)
            x, sample_weight = next(blocks, Block(torch.empty(0, 1)))
        x = to_feature_matrix(x, device).detach()  # type: ignore[arg-type]
        dataset = ClusterDataset.from_tensor(x, sample_weight, self.n_clusters, ranks, is_spherical)
        output_dtype = x.dtype if output_device == x.device else torch.float32

        def convert_results(centers: Tensor, objective: Tensor) -> tuple[Tensor, Tensor]:
            return (
                (centers + dataset.origin).to(output_device, output_dtype),
                dataset.rescale_objective(objective).to(output_device, output_dtype),
            )

        def report_iteration(iteration: int, centers: Tensor, objective: Tensor) -> None:
            if on_iteration is not None:
                on_iteration(iteration, *convert_results(centers, objective))

        monitor = Monitor(on_iteration and report_iteration, tuple(record_iterations))
        with dataset.points.create_execution_scope():
            if stream is None:
                result = self._fit_dataset(dataset, monitor)
                self._fitted_weight = dataset.mean_weight * dataset.total_row_count
            else:
                dataset = replace(dataset, mean_weight=1)  # The blocks keep their weights.
                blocks = chain([Block(x, sample_weight)], blocks)
                result = self._fit_stream(dataset, stream, blocks, monitor)
        if self.cluster_weights is not None:
            self.cluster_weights = None
        self.centers, self.objective = convert_results(result.centers, result.objective)
        if result.history or self.history:
            history = result.history
            self.history = history and History(
                history.iterations.to(output_device),
                *convert_results(history.centers, history.objective),
            )
        self.iterations = result.iterations.to(output_device)
        self._convert_extra_buffers(output_dtype, output_device)
        return self

    def partial_fit(self, x: TensorLike, sample_weight: TensorLike | None = None) -> Self:
        """Move each centre to the running mean of its rows, including those of `x`.

        The first call needs at least `n_clusters` rows, and selects the start. `objective` is then
        the sum of what each call has added, and `iterations` is the number of calls.
        """
        is_first, is_spherical = not self.centers.numel(), self.metric == "cosine"
        output_device = x.device if is_first and isinstance(x, Tensor) else self.centers.device
        x = to_feature_matrix(x, devices.get_float64_device(output_device)).detach()
        if sample_weight is not None:
            sample_weight = to_float_tensor("sample_weight", sample_weight, x.device).detach()
        if is_first:
            dataset = ClusterDataset.from_tensor(
                x, sample_weight, self.n_clusters, spherical=is_spherical
            )
            state, origin = self._start_online(dataset), dataset.origin
            dtype = x.dtype if output_device == x.device else torch.float32
        else:
            (state, origin), dtype = self._get_online_state(x), self.centers.dtype
        points = prepare_block(Block(x, sample_weight), origin, is_spherical)
        if not len(points.x):
            return self
        with points.create_execution_scope():
            self._add_block(state, points)
            self.centers = (state.centers + origin).to(output_device, dtype)
        self.objective = (state.errors / (1 + is_spherical)).to(output_device, dtype)
        self.cluster_weights = state.weights.cpu()
        if is_first:
            self.iterations = torch.zeros_like(self.objective, dtype=torch.int64)
            self._convert_extra_buffers(dtype, output_device)
        self.iterations = self.iterations + 1
        return self

    @property
    def best_trial(self) -> int:
        """The index of the trial with the lowest objective."""
        self._require_fitted()
        return int(self.objective.argmin())

    def predict(self, x: TensorLike, trial: int | None = None) -> Tensor:
        """Return the index of each row's nearest centre, (rows,), in `trial` or `best_trial`."""
        if requires_blocks(x, self.metric == "cosine"):
            return self._map_blocks(self.predict, x, trial)
        x, centers = self._prepare_inputs(x, trial)
        labels, _, sse = compute_assignment(x, centers)
        require_finite("x", isfinite(sse.item()) or is_all_finite(x))
        return labels[0].to(self.centers.device)

    def forward(self, x: TensorLike) -> Tensor:
        """Return `predict(x)`."""
        return self.predict(x)

    def distances(self, x: TensorLike, trial: int | None = None) -> Tensor:
        """Return the distances to the centres, (rows, clusters), differentiable in `x`."""

        def compute_distances(squared_distances: Tensor) -> Tensor:
            if self.metric == "cosine":
                return squared_distances / 2
            # The mask makes the gradient at a distance of 0 zero instead of NaN.
            is_zero, is_positive = squared_distances == 0, squared_distances > 0
            return squared_distances.masked_fill(is_zero, 1).sqrt() * is_positive

        return self._map_squared_distances(compute_distances, x, trial)

    def extra_repr(self) -> str:
        return f"n_clusters={self.n_clusters}, n_trials={self.n_trials}"

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "is_cosine"] = self.iterations.new_full(
            (), self.metric == "cosine", dtype=torch.bool
        )
        if self.cluster_weights is not None:
            state[prefix + "cluster_weights"] = self.cluster_weights

    def _fit_dataset(self, dataset: ClusterDataset, monitor: Monitor) -> FitResult:
        """Run all trials. The resulting centres are relative to `dataset.origin`."""
        raise NotImplementedError

    def _compute_statistics(self, points: TorchPoints, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cluster sums and each trial's objective, for centres about the origin."""
        raise NotImplementedError

    def _fit_stream(
        self, sample: ClusterDataset, stream: RowStream, blocks: Iterable[Block], monitor: Monitor
    ) -> FitResult:
        """Start on `sample`, improve that in one pass over `blocks`, and iterate on `stream`."""
        state = self._start_online(sample)
        if isinstance(self.init, str) or not stream.is_repeatable:
            for block in blocks:
                if len((points := prepare_block(block, sample.origin, sample.spherical)).x):
                    self._add_block(state, points)
        else:
            state.centers = self._initialize_centers(sample)
        self._fitted_weight = 2 * float(state.weights[0].sum())
        if not stream.is_repeatable:
            return FitResult(state.centers, state.errors, torch.ones_like(state.errors).long())
        step = StreamStep(sample, stream, self._compute_statistics)
        return fit_centers(step, state.centers, self.max_iter, self._get_min_shift(sample), monitor)

    def _start_online(self, dataset: ClusterDataset) -> OnlineState:
        with dataset.points.create_execution_scope():
            centers = self._fit_dataset(dataset, UNMONITORED).centers
            if isinstance(self.init, str):  # A single pass cannot leave a poor local optimum.
                centers = refine_centers(dataset, centers, self.seed, self._trial_indices)
        return OnlineState(
            centers, torch.zeros_like(centers[..., 0]), centers.new_zeros(len(centers))
        )

    def _get_online_state(self, x: Tensor) -> tuple[OnlineState, Tensor]:
        """Return the fitted state on the device of `x`, and the origin of its centres."""
        centers, is_spherical = self.centers.to(x.device).double(), self.metric == "cosine"
        origin = centers.new_zeros(centers.shape[2]) if is_spherical else centers[0, 0].clone()
        weights = self.cluster_weights
        if weights is None:  # A `state_dict` from `fit` has no row count, so it counts as a batch.
            total_weight = self._fitted_weight or len(x)
            weights = torch.full_like(centers[..., 0], total_weight / 2 / self.n_clusters)
        errors = self.objective.to(x.device).double() * (1 + is_spherical)
        return OnlineState(centers - origin, weights.to(x.device), errors), origin

    def _add_block(self, state: OnlineState, points: TorchPoints) -> None:
        is_spherical = self.metric == "cosine"
        state.add_block(
            points, self._compute_statistics, is_spherical, self.seed, self._trial_indices
        )

    def _convert_extra_buffers(self, dtype: torch.dtype, device: torch.device) -> None:
        """Convert the buffers that a subclass adds to the `dtype` and `device` of `centers`."""

    def _initialize_centers(self, dataset: ClusterDataset) -> Tensor:
        """Return the initial centres of all trials, relative to `dataset.origin`."""
        if isinstance(self.init, str):
            coreset = self._sample_coreset(dataset)
            return seed_centers(self.init, coreset, self.n_clusters, self.seed, self._trial_indices)
        shape = (self.n_trials, self.n_clusters, dataset.feature_count)
        if self.init.shape not in (shape, shape[1:]):
            raise InputError(
                f"init must have shape {shape[1:]} or {shape}; got {tuple(self.init.shape)}"
            )
        require_finite("init", is_all_finite(self.init))
        centers = self.init.to(dataset.origin.device) - dataset.origin
        return (normalize_rows(centers) if dataset.spherical else centers).expand(shape)

    def _sample_coreset(self, dataset: ClusterDataset) -> ClusterDataset:
        return sample_coreset(dataset, get_coreset_size(self.n_clusters), self.seed)

    @property
    def _trial_indices(self) -> range:
        return range(self.first_trial, self.first_trial + self.n_trials)

    def _get_min_shift(self, dataset: ClusterDataset) -> float:
        """Return the squared shift of the centres at or below which a trial has converged."""
        return self.tol * dataset.variance + self.n_clusters * dataset.resolution

    def _warn_if_too_few_distinct_rows(self, dataset: ClusterDataset) -> bool:
        """Warn and return `True` if `dataset` has fewer than `n_clusters` distinct rows."""
        distinct_count = dataset.count_distinct_rows(self.n_clusters)
        if distinct_count < self.n_clusters:
            message = (
                f"x has only {distinct_count} distinct rows for n_clusters={self.n_clusters}, so "
                f"some clusters are empty. Use n_clusters={distinct_count} or fewer"
            )
            warnings.warn(message, SwarmfitWarning, stacklevel=4)
        return distinct_count < self.n_clusters

    def _require_fitted(self) -> None:
        if not self.centers.numel():
            raise InputError(f"This {type(self).__name__} is not fitted yet; call fit first")

    def _prepare_inputs(self, x: TensorLike, trial: int | None) -> tuple[Tensor, Tensor]:
        """Return validated `x`, normalized if cosine, and the centres, (1, clusters, features)."""
        self._require_fitted()
        centers = self.centers
        trial_count, _, feature_count = centers.shape
        if trial is None:
            trial = self.best_trial if trial_count > 1 else 0
        if trial not in range(-trial_count, trial_count):
            raise InputError(f"trial must be from 0 to {trial_count - 1}; got {trial!r}")
        x = to_feature_matrix(x, devices.get_float64_device(centers.device))
        if x.shape[1] != feature_count:
            raise InputError(
                f"x has {x.shape[1]} features; expected {feature_count}, like the fitted centres"
            )
        x = x.double() if centers.dtype == torch.float64 else x
        centers = centers[trial, None] if trial_count > 1 else centers
        return normalize_rows(x) if self.metric == "cosine" else x, centers.to(x)

    def _map_blocks(self, function: Callable[..., Tensor], x: Any, trial: int | None) -> Tensor:
        return torch.cat([function(x[rows], trial) for rows in split_into_row_blocks(x)])

    def _map_squared_distances(
        self, function: Callable[[Tensor], Tensor], x: TensorLike, trial: int | None
    ) -> Tensor:
        """Apply `function` to squared distances, (clusters, rows), and return (rows, clusters)."""
        if requires_blocks(x, self.metric == "cosine"):
            return self._map_blocks(partial(self._map_squared_distances, function), x, trial)
        x, centers = self._prepare_inputs(x, trial)
        require_finite("x", is_all_finite(x.detach()))
        output_dtype = torch.float32 if x.device != self.centers.device else x.dtype
        points, results = select_backend(x).prepare_points(x), []
        for block in points.split_rows(centers):
            squared_distances = points.compute_squared_distances(centers, block)[0]
            if self.metric == "cosine":  # A zero row is orthogonal to every centre.
                squared_distances = squared_distances.masked_fill(~x[block].any(1), 2)
            results.append(function(squared_distances).T.to(output_dtype))
        return torch.cat(results).to(self.centers.device)


def _prepare_state_load(module: Clustering, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Give `module` the metric of `state`, and its data-dependent buffer shapes and dtypes."""
    if (is_cosine := state.pop(prefix + "is_cosine", None)) is not None:  # Absent in format 2.
        module.metric = "cosine" if is_cosine else "euclidean"
    module.cluster_weights = state.pop(prefix + "cluster_weights", None)
    for name, buffer in module.named_buffers():
        if (saved := state.get(prefix + name)) is not None:
            dtype = (
                saved.dtype
                if saved.dtype != torch.float64
                else devices.get_widest_dtype(buffer.device)
            )
            setattr(module, name, torch.empty_like(saved, dtype=dtype, device=buffer.device))


_take_shapes = _prepare_state_load  # The name in format 2 pickles.
