"""The TensorBoard logger of a run: curves, hyperparameters, final metrics and embeddings."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from swarmfit import atomic_io
from swarmfit.report.scores import KEY_METRICS
from swarmfit.storage.results import (
    Results,
    compute_mean_and_std,
    drop_ignored_keys,
    find_sweep_directory,
    flatten_config,
)
from swarmfit.storage.sweep_manifest import SweepManifest

# The HParams tab takes its columns from the first run that it reads, and its parallel coordinates
# omit a run that lacks one, so every run logs all of these. The tab initially shows the first five
# columns in alphabetical order, so these get a prefix that sorts them after the swept keys.
HPARAM_KEYS = (
    *("protocol", "seed", "trials", "scale", "clusters", "loss"),
    *("model.hidden", "model.activation", "pso.rule", "pso.topology", "pso.particles"),
    *("pso.iterations", "pso.inertia", "pso.cognitive", "pso.social", "pso.clamp", "pso.penalty"),
    *("adam.iterations", "adam.learning_rate", "adam.penalty"),
)
# Every run also declares all of these metrics, and logs those that it computes.
HPARAM_METRICS = ("accuracy", "balanced_accuracy", "rmse", "silhouette", "seconds", *KEY_METRICS)


class RunLogger(TensorBoardLogger):
    """Writes events directly into `run_directory`, so that TensorBoard names the run after it."""

    def __init__(self, run_directory: Path) -> None:
        super().__init__(
            run_directory, name="", version="", default_hp_metric=False, max_queue=10_000
        )
        self.run_directory = run_directory

    def save(self) -> None:
        """Skip Lightning's `hparams.yaml`, because `.hydra/` already contains the config."""

    def log_results(self, results: Results, details: dict[str, np.ndarray]) -> None:
        """Log the final metrics, the hyperparameters and a clustering's rows. Close the writer."""
        writer = self.experiment
        means = {name: compute_mean_and_std(values)[0] for name, values in results.metrics.items()}
        for name, value in (means | {"seconds": results.fit_seconds}).items():
            writer.add_scalar(f"final/{name}", value)
        hyperparameters = _format_hyperparameters(results, self._get_swept_keys(results.overrides))
        declaration = hparams(hyperparameters, {f"final/{name}": 0 for name in HPARAM_METRICS})[0]
        for summary in (declaration, *hparams(hyperparameters, {})[1:]):
            writer.file_writer.add_summary(summary)
        if "rows" in details:
            metadata = [[cluster] for cluster in details["labels"][0]]
            y_true = details.get("truth", np.full(len(metadata), -1))
            for row, label in zip(metadata, y_true, strict=True):
                row.append(" ".join(results.classes[label].split()) if label >= 0 else "?")
            points = details["rows"] / details["spread"]
            points = (points - points.mean(0)).astype(np.float32)
            _write_projector(self.run_directory, points, metadata)
        writer.close()

    def _get_swept_keys(self, overrides: list[str]) -> list[str]:
        """Return the keys that the enclosing sweep varies, or else its optimizer overrides."""
        if not (sweep_directory := find_sweep_directory(self.run_directory)):
            return []
        keys = [override.lstrip("+").partition("=")[0] for override in overrides]
        optimizer_keys = [key for key in keys if key.startswith(("pso.", "adam."))]
        return SweepManifest.load(sweep_directory).swept_keys or optimizer_keys


def _write_projector(run_directory: Path, points: np.ndarray, metadata: list[list[Any]]) -> None:
    """Write the Projector's files via a temporary directory: TensorBoard overwrites any file."""
    with TemporaryDirectory() as temporary_directory:
        with SummaryWriter(temporary_directory) as writer:
            writer.add_embedding(points, metadata, tag="rows", metadata_header=["cluster", "class"])
        atomic_io.write_files(
            {
                run_directory / path.relative_to(temporary_directory): path.read_bytes()
                for path in Path(temporary_directory).rglob("*")
                if path.suffix in (".tsv", ".pbtxt")
            }
        )


def _format_hyperparameters(results: Results, swept_keys: list[str]) -> dict[str, str]:
    """Return the values as strings, because any may be a range, `auto`, or unused by the method."""
    values = drop_ignored_keys(flatten_config(results.config), results.config)
    values |= {name: getattr(results, name) for name in ("dataset", "method", "protocol")}
    leading_columns = {key: values.get(key, "-") for key in ["dataset", "method", *swept_keys]}
    return leading_columns | {f"with {key}": values.get(key, "-") for key in HPARAM_KEYS}
