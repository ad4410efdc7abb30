"""`method=kmeans`, `fcm` and `pso_kmeans`: clusterings of all rows. A step fits several trials."""

import warnings
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans, assign_labels
from swarmfit.cluster.base import Clustering
from swarmfit.cluster.selection import select_clusters
from swarmfit.compute.rng import create_generator
from swarmfit.config.run import RunConfig
from swarmfit.data.preprocess import Preprocessor, make_infinite_limits
from swarmfit.errors import InputError, SwarmfitWarning, prefix_error_keys
from swarmfit.metrics.clustering import (
    clustering_scores,
    compute_contingency_tables,
    find_best_matching,
)
from swarmfit.metrics.external import count_matched_rows
from swarmfit.storage.predictor import ClusterPredictor, Columns
from swarmfit.swarm import Rule
from swarmfit.tasks import cluster_summary
from swarmfit.tasks.base import Task, TaskResult, concatenate_by_key
from swarmfit.tasks.datamodule import TableDataModule

MAX_FLOAT64_CELLS = 2**18  # Tables up to this size are clustered in float64.
MAX_SAMPLE_ROWS = 2000  # for figures and curves
MAX_WORK_PER_STEP = 2**26  # trials × rows × clusters in one step, which takes a few seconds


class ClusteringTask(Task):
    """Fits K-Means. Other clustering methods override `build`.

    Attributes:
        clusters: The number of clusters.
        sample_indices, sample_x, sample_labels: The rows for figures and curves, the same on
            every rank.
        recorded_iterations: The iterations at which curves have a point, geometrically spaced.
        trial_curves: The curves by name, each (completed trials, recorded iterations).
    """

    progress_unit = "trials"
    needs_target = False

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        table = data.table
        self.inputs = Preprocessor.fit(
            data.x, None, config.scale, table.schema.indicators, self.ranks
        )
        # Outliers do not affect the scale. They are not compressed: a clustering should show them.
        self.inputs.load_state_dict(make_infinite_limits(self.inputs.fill), strict=False)
        self.metric = config.clustering.get("metric", "euclidean")
        is_unscaled = config.scale == "none" and self.metric != "cosine"
        use_float64 = is_unscaled or table.total_row_count * data.x.shape[1] <= MAX_FLOAT64_CELLS
        self.x = self.inputs.transform_table(
            data.x, torch.float64 if use_float64 else torch.float32
        )
        self._check_overflow()
        self.classes = table.schema.classes
        self.labels = data.y if self.classes else None
        if table.schema.task == "regression":
            message = (
                f"{table.schema.target!r} was selected as the target, so it was not clustered. "
                "To cluster every column, set dataset.target=null"
            )
            warnings.warn(message, SwarmfitWarning, stacklevel=1)
        self.selection: dict[str, Any] = {}
        self.clusters = self._resolve_cluster_count()
        self.total_units = config.trials
        with prefix_error_keys("clustering"):
            self.clustering = self.build(n_trials=config.trials, seed=config.seed)
        self.resolved_config = {"clusters": "auto" if self.selection else self.clusters}

        sample_size = min(table.total_row_count, MAX_SAMPLE_ROWS)
        sample = create_generator(config.seed, "shown").choice(
            table.total_row_count, sample_size, replace=False
        )
        indices = torch.from_numpy(np.sort(sample)).to(self.x.device)
        self.sample_indices, self.sample_x = indices, self.ranks.gather_rows(self.x, indices)
        if self.metric == "cosine":
            self.sample_x = normalize_rows(self.sample_x)
        self.sample_labels = (
            None if self.labels is None else self.ranks.gather_rows(self.labels, indices)
        )
        iterations = np.geomspace(1, self.clustering.max_iter, 100)
        self.recorded_iterations = sorted({round(iteration) for iteration in iterations})
        self.trial_curves: dict[str, Tensor] = {}

    def build(self, **arguments: Any) -> Clustering:
        """Return an unfitted clustering. Pass it `arguments`: the trials to fit and the seed."""
        return KMeans(self.clusters, **arguments, **self._get_options())

    def get_backend_name(self) -> str:
        return select_backend(self.x).name

    def configure_optimizers(self) -> None:
        return None

    def run_step(self) -> None:
        max_trial_count = max(
            1, MAX_WORK_PER_STEP // (self.data.table.total_row_count * self.clusters)
        )
        trial_count = min(max_trial_count, self.total_units - self.completed_units)
        chunk = self.build(
            n_trials=trial_count, first_trial=self.completed_units, seed=self.config.seed
        )
        chunk.fit(self.x, ranks=self.ranks, record_iterations=self.recorded_iterations)
        with self.pause_timer():
            self._record_history(chunk)
        previous_state = self.clustering.state_dict() if self.completed_units else {}
        self.clustering.load_state_dict(concatenate_by_key(previous_state, chunk.state_dict()))
        self.completed_units += trial_count
        self.log_dict({"objective": self.clustering.objective.mean().cpu()}, logger=False)
        if self.completed_units == self.total_units:
            with self.pause_timer():
                self._record_curves()

    def compute_result(self) -> TaskResult:
        clustering, table = self.clustering, self.data.table
        scores = self._compute_scores()
        best_and_worst = torch.stack([clustering.objective.argmin(), clustering.objective.argmax()])
        column_scale = self.inputs.column_scale.flatten()
        details = {
            "rows": self.inputs.inverse_transform(self.sample_x)[0],
            "centers": self.inputs.inverse_transform(clustering.centers[best_and_worst]),
            "labels": assign_labels(self.sample_x, clustering.centers[best_and_worst]),
            "shown_trials": best_and_worst,
            "spread": column_scale.where(column_scale > 0, 1),
        }
        cluster_names = []
        if self.labels is not None and self.sample_labels is not None:
            matching, confusion = self._match_classes(self.labels)
            details |= {
                "truth": self.sample_labels,
                "matching": matching[best_and_worst],
                "confusion": confusion,
            }
            cluster_names = [
                self.classes[class_code] if class_code >= 0 else f"cluster {index}"
                for index, class_code in enumerate(matching[best_and_worst[0]].tolist())
            ]
        model = ClusterPredictor(table.schema, self.inputs, clustering, cluster_names)
        prediction_columns = model.predict_columns(table.insert_blank_rows(self.data.x, torch.nan))
        details |= self._compute_profiles(prediction_columns)
        cluster_columns = cluster_summary.build_cluster_columns(
            table.schema, details["sizes"], model.centers, cluster_names
        )
        if self.ranks.rank:  # All ranks' rows are concatenated in the file.
            cluster_columns = {name: column[:0] for name, column in cluster_columns.items()}
        predictions = {
            "predictions.csv": table.add_key_columns(prediction_columns),
            "clusters.csv": cluster_columns,
        }
        if (test_table := self.data.test_table) is not None:
            test_columns = model.predict_columns(model.encode_features(test_table.x))
            predictions["test_predictions.csv"] = test_table.add_key_columns(test_columns)
        result_fields = {"task": "clustering", "selection": self.selection}
        return TaskResult(model, scores, predictions, details, result_fields)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["history"] = self.trial_curves

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.trial_curves = checkpoint["history"]

    def _check_overflow(self) -> None:
        """Raise on every rank if a value is so large that squared distances would overflow."""
        table, limit, local_cell = self.data.table, torch.finfo(self.x.dtype).max ** 0.4, None
        if not -limit < self.x.min() <= self.x.max() < limit:
            row, column = (~(self.x.abs() < limit)).nonzero()[0].tolist()
            local_cell = table.schema.feature_names[column], table.x[row, column]
        for name, value in filter(None, self.ranks.all_gather(local_cell)):
            raise InputError(
                f"The value {value:g} in {name!r} is too large to cluster without overflow. "
                "Correct it or leave the cell empty"
            )

    def _get_options(self, *extra_keys: str) -> dict[str, Any]:
        keys = ("init", "max_iter", "tol", "metric", *extra_keys)
        return {key: value for key, value in self.config.clustering.items() if key in keys}

    def _resolve_cluster_count(self) -> int:
        """Return `config.clusters` or the number of classes; otherwise search, into `selection`."""
        requested, row_count = (
            self.config.clusters or len(self.classes),
            self.data.table.total_row_count,
        )
        if isinstance(requested, int) and requested:
            if requested > row_count:
                raise InputError(f"clusters must be at most the {row_count} rows; got {requested}")
            return requested
        max_cluster_count = self.config.clustering["max_clusters"]
        selection = select_clusters(
            self.x,
            range(2, max_cluster_count + 1),
            seed=self.config.seed,
            ranks=self.ranks,
            metric=self.metric,
        )
        self.selection = asdict(selection)
        return selection.best

    def _record_history(self, chunk: Clustering) -> None:
        """Store the center paths and curve points of the trials in `chunk`."""
        assert chunk.history is not None
        centers, objectives = chunk.history.centers.unbind(1), chunk.history.objective.unbind(1)
        self._save_center_paths(chunk, [*centers, chunk.centers])
        points = [
            self._compute_curve_point(*state)
            for state in zip(centers[1:], objectives[1:], strict=True)
        ]
        final_point = self._compute_curve_point(chunk.centers, chunk.objective)
        points += [final_point] * (len(self.recorded_iterations) - len(points))
        curves = {name: torch.stack([point[name] for point in points], 1) for name in points[0]}
        self.trial_curves = concatenate_by_key(self.trial_curves, curves)

    def _record_curves(self) -> None:
        last_iteration = int(self.clustering.iterations.max())
        for index, iteration in enumerate(self.recorded_iterations):
            values = {name: curve[:, index] for name, curve in self.trial_curves.items()}
            self.record_curve_point(min(iteration, last_iteration), values)
            if iteration >= last_iteration:
                break

    def _save_center_paths(self, chunk: Clustering, center_history: list[Tensor]) -> None:
        """Keep the center paths of the best and the worst trial so far."""
        if self.completed_units and not self.snapshots:  # A checkpoint of format 1 has no paths.
            return
        previous_objective = (
            self.clustering.objective if self.completed_units else chunk.objective[:0]
        )
        objective = torch.cat([previous_objective, chunk.objective])
        paths = []
        for index, trial in enumerate([int(objective.argmin()), int(objective.argmax())]):
            if trial >= self.completed_units:
                path = cluster_summary.subsample_center_path(
                    center_history, trial - self.completed_units
                )
                paths.append(self.inputs.inverse_transform(path).float().cpu())
            else:
                paths.append(self.snapshots["paths"][index])
        self.snapshots = {"paths": torch.stack(paths)}

    def _compute_curve_point(self, centers: Tensor, objective: Tensor) -> dict[str, Tensor]:
        point = {"objective": objective.to("cpu", copy=True)}
        if self.sample_labels is not None:
            assigned = assign_labels(self.sample_x, centers)
            tables = compute_contingency_tables(
                assigned, self.sample_labels, self.clusters, len(self.classes)
            ).cpu()
            correct_counts = count_matched_rows(tables, find_best_matching(tables))
            point["accuracy"] = correct_counts.sum(1) / tables.sum((1, 2))
        return point

    def _compute_scores(self) -> dict[str, Tensor]:
        clustering = self.clustering
        fuzzifier = clustering.fuzzifier.item() if isinstance(clustering, FuzzyCMeans) else None
        scores = clustering_scores(
            self.x,
            clustering.centers,
            self.labels,
            fuzzifier,
            seed=clustering.seed,
            ranks=self.ranks,
            metric=self.metric,
        )
        scores |= {"objective": clustering.objective, "iterations": clustering.iterations}
        if fuzzifier is not None:
            scores["fuzzifier"] = torch.full((self.total_units,), fuzzifier, dtype=torch.float64)
        return scores

    def _compute_profiles(self, predictions: Columns) -> dict[str, Tensor]:
        """Return the best trial's sizes, means, exemplars and, if fuzzy, ambiguous row counts."""
        table, device = self.data.table, self.x.device
        assigned: Any = predictions.get("cluster", predictions["prediction"])
        is_kept = (
            np.ones(len(assigned), bool)
            if table.blank_row_mask is None
            else table.blank_row_mask.is_kept
        )
        masks = {"sizes": is_kept}
        if isinstance(self.clustering, FuzzyCMeans):
            masks["between"] = is_kept & cluster_summary.is_membership_ambiguous(predictions)
        details = {}
        for name, mask in masks.items():
            local_counts = np.bincount(assigned[mask], minlength=self.clusters)
            details[name] = self.ranks.all_reduce_sum(torch.from_numpy(local_counts))
        # On the CPU, where `index_add_` is deterministic.
        x, labels = torch.from_numpy(table.x), torch.from_numpy(assigned[is_kept]).long()
        shift = self.inputs.fill.flatten().cpu()
        details |= cluster_summary.compute_moments(x, labels, self.clusters, shift, self.ranks)
        best_centers = self.clustering.centers[self.clustering.best_trial]
        exemplars = cluster_summary.find_exemplars(self.sample_x, best_centers)
        indices = self.sample_indices[exemplars.to(device)]
        row_numbers = self.ranks.gather_rows(
            torch.from_numpy(table.row_numbers).to(device), indices
        ).cpu()
        return details | {
            "typical": self.ranks.gather_rows(self.data.x, indices),
            "typical_rows": row_numbers.where(exemplars >= 0, 0),
        }

    def _match_classes(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cluster's class, (trials, clusters), and all trials' confusion matrix."""
        class_count = len(self.classes)
        center_chunks = self.clustering.centers.split(max(1, MAX_WORK_PER_STEP // 8 // len(self.x)))
        local_tables = [
            compute_contingency_tables(
                assign_labels(self.x, centers), labels, self.clusters, class_count
            )
            for centers in center_chunks
        ]
        tables = self.ranks.all_reduce_sum(torch.cat(local_tables))
        matching = find_best_matching(tables)
        confusion = tables.new_zeros(class_count + 1, class_count)  # Row 0: unmatched clusters.
        confusion.index_add_(0, matching.flatten() + 1, tables.flatten(0, 1))
        return matching, confusion[1:].T


class FuzzyTask(ClusteringTask):
    """Fits fuzzy c-means."""

    def build(self, **arguments: Any) -> Clustering:
        return FuzzyCMeans(self.clusters, **arguments, **self._get_options("m"))


class SwarmStartTask(ClusteringTask):
    """Fits K-Means from the centers that a particle swarm finds."""

    def build(self, **arguments: Any) -> Clustering:
        pso = self.config.pso
        factory = PSOKMeans.plain if self.config.clustering.get("plain") else PSOKMeans
        arguments |= self._get_options()
        parameter_names = {"particles": "particles", "iterations": "swarm_iterations"}
        arguments |= {name: pso[key] for key, name in parameter_names.items() if key in pso}
        default = factory(self.clusters, **arguments)
        overrides = {field.name: pso[field.name] for field in fields(Rule) if field.name in pso}
        overrides["iterations"] = default.swarm_iterations
        return factory(self.clusters, **arguments, rule=replace(default.rule, **overrides))
