"""Display names of methods, baselines and metrics. An unlisted key is displayed unchanged."""

from swarmfit.storage.results import Results

MLP_TARGET = "swarmfit.models.FeedForward"
NETWORK_OPTIMIZERS = {"fnn_pso": "PSO", "fnn_adam": "Adam"}
METHOD_NAMES = {
    "kmeans": "K-Means",
    "fcm": "Fuzzy C-Means",
    "pso_kmeans": "PSO-started K-Means",
    "random_forest": "Random forest",
    "gradient_boosting": "Gradient boosting",
}
METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "rmse": "RMSE",
    "r2": "R²",
    "mae": "Mean absolute error",
    "cost": "Cost",
    "validation_loss": "Validation loss",
    "f1_macro": "Macro F1",
    "f1_micro": "Micro F1",
    "auc": "ROC AUC",
    "average_precision": "Average precision",
    "log_loss": "Log loss",
    "precision": "Precision",
    "recall": "Recall",
    "penalty": "L2 penalty",
    "fine_tuned": "Fine-tuned",
    "gbest_loss": "gbest loss",
    "train_loss": "Training loss (Adam)",
    "train_accuracy": "Training accuracy",
    "val_loss": "Validation loss",
    "val_accuracy": "Validation accuracy",
    "val_rmse": "Validation RMSE",
    "test_accuracy": "Test accuracy",
    "train_rmse": "Training RMSE",
    "test_rmse": "Test RMSE",
    "inter_cluster_distance": "Inter-cluster distance",
    "intra_cluster_distance": "Intra-cluster distance",
    "quantization_error": "Quantization error",
    "adjusted_rand": "Adjusted Rand index",
    "silhouette": "Silhouette",
    "sse": "Sum of squared errors",
    "objective": "Objective",
    "iterations": "Iterations",
    "loss": "Loss",
    "diversity": "Diversity",
    "nmi": "Normalised mutual information",
    "davies_bouldin": "Davies-Bouldin index",
    "calinski_harabasz": "Calinski-Harabasz index",
    "partition_coefficient": "Partition coefficient",
    "partition_entropy": "Partition entropy",
    "fuzzifier": "Fuzzifier",
    "xie_beni": "Xie-Beni index",
    "min_center_distance": "Minimum distance between centres",
    "mean_squared_distance": "Mean squared distance",
    "mean_cluster_squared_distance": "Mean squared distance by cluster",
    "elbow_ratio": "Elbow ratio",
}
GBEST_LOSS_DEFINITION = "The gbest loss is the training loss of the swarm's global best position."
ELBOW_RATIO_DEFINITION = (
    "The elbow ratio of k is the decrease in log SSE from the k-th cluster, divided by the "
    "largest decrease from any later one."
)


def get_method_name(results: Results) -> str:
    """Return the display name of the run's method. A custom model is not called an MLP."""
    if optimizer_name := NETWORK_OPTIMIZERS.get(results.method):
        model_target = results.config.get("model", {}).get("_target_", MLP_TARGET)
        return f"{'MLP' if model_target == MLP_TARGET else 'Custom model'} ({optimizer_name})"
    if results.method == "sklearn":
        return results.config["estimator"]["_target_"].rpartition(".")[2]
    return METHOD_NAMES.get(results.method, results.method)


def get_baseline_name(results: Results, baseline: str) -> str:
    """Return the display name of `baseline`, a key of `results.baselines`, for the run's task."""
    if results.task == "regression":
        names = {"constant": "Mean predictor", "linear": "Linear regression"}
    else:
        # The constant that minimizes a cost need not be the majority class.
        constant_name = "Constant class" if "cost" in results.metrics else "Majority class"
        names = {"constant": constant_name, "linear": "Logistic regression"}
    return names.get(baseline, baseline)


def get_metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)
