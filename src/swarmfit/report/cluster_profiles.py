"""Cluster count, sizes, means and distinguishing features, in the units of the input table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swarmfit.report.display_names import ELBOW_RATIO_DEFINITION
from swarmfit.report.markup import TextTable, build_table
from swarmfit.report.scores import describe_sample, format_count
from swarmfit.storage.results import Results, compute_mean_and_std

MAX_CLUSTERS, MAX_FEATURES, MAX_DISTINGUISHING_FEATURES = 30, 12, 4
MAX_EXPANDED_CLUSTERS = 8  # With more clusters, the table of representative rows is collapsed.
MIN_Z_SCORE = 0.4  # The smallest absolute z-score of a distinguishing feature.
CLEAR_ELBOW_FACTOR = 1.5  # The best elbow ratio over the second best, from which k is clear.
AMBIGUOUS_COLUMN = "Ambiguous rows"
# The words for a negative and a positive z-score, by feature kind.
DIRECTION_WORDS = {"category": ("less", "more"), "date": ("early", "late")}


@dataclass
class ClusterProfiles:
    """The clusters of the best trial, which is the one with the lowest objective.

    Statistics that a format 1 run lacks are estimated from its stored sample of rows.
    """

    results: Results
    details: dict[str, np.ndarray]

    @classmethod
    def from_run(cls, results: Results, details: dict[str, np.ndarray]) -> ClusterProfiles | None:
        """Return None if `details` contains no clustering."""
        return cls(results, details) if {"rows", "centers", "labels"} <= details.keys() else None

    @cached_property
    def centers(self) -> np.ndarray:
        return self.details["centers"][0]

    @cached_property
    def sizes(self) -> np.ndarray:
        labels = self.details["labels"][0]
        sample_sizes = np.bincount(labels, minlength=len(self.centers))
        estimated_sizes = sample_sizes * self.results.rows / len(labels)
        return self.details.get("sizes", estimated_sizes.round().astype(int))

    @cached_property
    def means(self) -> np.ndarray:
        """The mean of each cluster's rows, (clusters, features).

        Without stored means, the centers are used. A fuzzy center is biased towards the overall
        mean by the rows of other clusters, so a fuzzy run uses the means of the stored sample.
        """
        if "means" in self.details:
            return self.details["means"]
        means, labels = self.centers.astype(float), self.details["labels"][0]
        if self._has_sampled_means:
            for cluster in np.unique(labels):
                means[cluster] = self.details["rows"][labels == cluster].mean(0)
        return means

    @cached_property
    def overall_mean(self) -> np.ndarray:
        if "means" in self.details:
            return self.details["overall"]
        return self.sizes @ self.means / self.sizes.sum()

    @cached_property
    def z_scores(self) -> np.ndarray:
        """`means` minus `overall_mean`, in standard deviations, (clusters, features)."""
        std = self.details.get("deviation", np.nan_to_num(self.details["rows"]).std(0))
        is_variable = std > 1e-12 * abs(self.overall_mean)
        return np.nan_to_num((self.means - self.overall_mean) / np.where(is_variable, std, np.inf))

    @cached_property
    def largest_clusters(self) -> list[int]:
        """The indices of the `MAX_CLUSTERS` largest clusters, in ascending order."""
        return sorted(np.argsort(-self.sizes, kind="stable")[:MAX_CLUSTERS].tolist())

    def describe_clustering(self) -> list[str]:
        """Return sentences on the cluster count, the separation and ambiguous memberships."""
        sentences = [self._describe_cluster_count()]
        silhouette, _ = compute_mean_and_std(self.results.metrics.get("silhouette", []))
        if np.isfinite(silhouette):
            level = "Good" if silhouette >= 0.5 else "Weak" if silhouette >= 0.25 else "Poor"
            sentences.append(f"{level} separation: the silhouette is {silhouette:.2f}.")
        if "between" in self.details:
            ambiguous_count = int(self.details["between"].sum())
            sentences.append(
                f"Ambiguous membership in {format_count(ambiguous_count, 'row')} "
                f"({ambiguous_count / self.results.rows:.0%}): "
                "the largest membership is less than twice the second largest."
            )
        return sentences

    def build_summary_table(self) -> TextTable:
        """Tabulate each cluster's size and distinguishing features."""
        ambiguous_counts, has_classes = self.details.get("between"), "matching" in self.details
        rows = (
            [
                f"cluster {cluster}",
                *([self._get_matched_class(cluster)] if has_classes else []),
                f"{self.sizes[cluster]:,} ({self.sizes[cluster] / self.sizes.sum():.0%})",
                *([] if ambiguous_counts is None else [f"{ambiguous_counts[cluster]:,}"]),
                self._describe_distinguishing_features(cluster),
            ]
            for cluster in self.largest_clusters
        )
        name_columns = ["Cluster", "Matched class"] if has_classes else ["Cluster"]
        count_columns = ["Rows"] if ambiguous_counts is None else ["Rows", AMBIGUOUS_COLUMN]
        feature_column = "Distinguishing features"
        if self._has_original_units:
            feature_column += " (mean vs all rows)"
        note = "For the best trial, which has the lowest objective."
        if len(self.centers) > MAX_CLUSTERS:
            note += f" The {MAX_CLUSTERS} largest clusters are shown; clusters.csv lists all."
        if len(self.details["rows"]) < self.results.rows:
            if "sizes" not in self.details:
                note += " Sizes are estimated from a sample."
            if self._has_sampled_means:
                note += " Means are estimated from a sample."
        alignment = "l" * len(name_columns) + "r" * len(count_columns) + "p"
        header = [*name_columns, *count_columns, feature_column]
        return build_table("", header, rows, alignment, note)

    def build_feature_tables(self) -> list[TextTable]:
        """Tabulate means and representative rows, for the features that vary most by cluster."""
        between_variance = self.sizes @ self.z_scores**2
        features = sorted(np.argsort(-between_variance, kind="stable")[:MAX_FEATURES].tolist())
        tables = [self._build_means_table(features)]
        if "typical" in self.details:
            tables.append(self._build_representative_table(features))
        return tables

    @property
    def _has_original_units(self) -> bool:
        """Whether `means` is in the input table's units. Cosine centers have unit length."""
        metric = self.results.config.get("clustering", {}).get("metric")
        return "means" in self.details or metric != "cosine"

    @property
    def _has_sampled_means(self) -> bool:
        return "means" not in self.details and "partition_coefficient" in self.results.metrics

    def _describe_cluster_count(self) -> str:
        cluster_count, selection = len(self.centers), self.results.selection
        subject = format_count(cluster_count, "cluster")
        if not selection:
            is_class_count = len(self.results.classes) == cluster_count
            return f"{subject}, {'the number of classes' if is_class_count else 'as configured'}."
        ratios = np.nan_to_num(np.array(selection["score"], float))
        candidates = sorted(zip(ratios, selection["k"], strict=True), reverse=True)
        if len(candidates) == 1:
            return f"{subject}, selected automatically."
        (best_ratio, _), (second_ratio, second_count), *_ = candidates
        margin = "wide" if best_ratio >= CLEAR_ELBOW_FACTOR * second_ratio else "narrow"
        return (
            f"{subject}, selected automatically by a {margin} margin: the elbow ratio is "
            f"{best_ratio:.2f}, against {second_ratio:.2f} for k = {second_count}. "
            f"{ELBOW_RATIO_DEFINITION}"
        )

    def _build_means_table(self, features: list[int]) -> TextTable:
        means = {f"cluster {cluster}": self.means[cluster] for cluster in self.largest_clusters}
        rows = (
            [name, *(self._format_mean(feature, values[feature]) for feature in features)]
            for name, values in (means | {"all rows": self.overall_mean}).items()
        )
        note = ""
        if self.centers.shape[1] > MAX_FEATURES:
            note = f"The {MAX_FEATURES} features that differ most between clusters."
        units = "in the original units" if self._has_original_units else "at unit length"
        header = ["Cluster", *map(self._get_feature_name, features)]
        return build_table(f"Cluster means, {units}", header, rows, note=note)

    def _build_representative_table(self, features: list[int]) -> TextTable:
        rows = (
            [
                f"cluster {cluster}",
                f"{row_number:,}",
                *(self._format_cell(feature, values[feature]) for feature in features),
            ]
            for cluster in self.largest_clusters
            for row_number, values in zip(
                self.details["typical_rows"][cluster], self.details["typical"][cluster], strict=True
            )
            if row_number
        )
        sample = describe_sample(len(self.details["rows"]), self.results.rows, "rows")
        return build_table(
            "Representative rows",
            ["Cluster", "Row", *map(self._get_feature_name, features)],
            rows,
            "ll",
            f"The rows nearest to each centre, among {sample}.",
            is_collapsed=len(self.largest_clusters) > MAX_EXPANDED_CLUSTERS,
        )

    def _get_matched_class(self, cluster: int) -> str:
        class_index = self.details["matching"][0, cluster]
        return self.results.classes[class_index] if class_index >= 0 else ""

    def _get_feature_name(self, feature: int) -> str:
        names = self.results.feature_names
        return names[feature] if names else f"feature {feature}"

    def _get_feature_kind(self, feature: int) -> str:
        return self.results.feature_kinds[feature] if self.results.feature_kinds else "number"

    def _describe_distinguishing_features(self, cluster: int) -> str:
        """List the features with the largest absolute z-scores, at most one per input column."""
        if not self.sizes[cluster]:
            return "No rows"
        z_scores = self.z_scores[cluster]
        # The two levels of a binary column tie; 0.999 selects the overrepresented one.
        order = np.argsort(-np.maximum(z_scores, -0.999 * z_scores), kind="stable")
        descriptions: dict[str, str] = {}
        for feature in order[: 4 * MAX_DISTINGUISHING_FEATURES]:
            if abs(z_scores[feature]) < MIN_Z_SCORE:
                continue
            name, kind = self._get_feature_name(feature), self._get_feature_kind(feature)
            direction = DIRECTION_WORDS.get(kind, ("low", "high"))[int(z_scores[feature] > 0)]
            description = f"{direction} {name}"
            if self._has_original_units:
                cluster_mean = self._format_mean(feature, self.means[cluster, feature])
                overall_mean = self._format_mean(feature, self.overall_mean[feature])
                description += f": {cluster_mean} vs {overall_mean}"
            column = name.partition("=")[0] if kind == "category" else name
            descriptions.setdefault(column, description)
        if not descriptions:
            return f"Within {MIN_Z_SCORE} standard deviations of the mean in every column"
        return "; ".join(list(descriptions.values())[:MAX_DISTINGUISHING_FEATURES])

    def _format_mean(self, feature: int, value: float) -> str:
        kind = self._get_feature_kind(feature)
        if not np.isfinite(value):
            return ""
        if kind == "date":
            return str(np.datetime64(int(value), "D"))
        if kind == "category":
            return f"{value:z.0%}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{round(value, 12):z.3g}"

    def _format_cell(self, feature: int, value: float) -> str:
        if self._get_feature_kind(feature) == "category":
            return "yes" if value else "no"
        return self._format_mean(feature, value)
