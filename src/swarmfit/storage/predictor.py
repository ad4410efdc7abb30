"""The stored model of a finished run: fitted preprocessing and parameters, for inference."""

import os
import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swarmfit import models
from swarmfit.cluster import FuzzyCMeans, KMeans
from swarmfit.cluster.base import Clustering
from swarmfit.compute import thread_pool
from swarmfit.data.preprocess import BUFFER_NAMES, Preprocessor, Target
from swarmfit.data.read import encode_rows
from swarmfit.data.table import Categorical, Schema
from swarmfit.errors import InputError
from swarmfit.import_policy import list_untrusted_imports, require_trust
from swarmfit.network.decision_rule import predict_classes
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.estimator_ensemble import EstimatorEnsemble
from swarmfit.storage.export import InferenceModule, NetworkStack, export_module
from swarmfit.storage.results import MODEL_FILE
from swarmfit.storage.serialization import load_archive, save_archive

TRUST_OPTION = "--trust-code, or in Python trust_code=True"

type Columns = dict[str, Any]


class Predictor(nn.Module):
    """The base class of network and cluster predictors.

    A `rows` argument is the path of a table, a DataFrame, or an array of encoded features.
    """

    def __init__(self, schema: Schema, inputs: Preprocessor) -> None:
        super().__init__()
        self.schema, self.inputs = schema, inputs

    def predict(self, rows: Any) -> np.ndarray:
        """Return each row's class name as in the training file, target value or cluster index."""
        prediction = self.predict_columns(self.encode_features(rows))["prediction"]
        if isinstance(prediction, Categorical):
            return np.array(prediction.names)[prediction.codes]
        return prediction

    def predict_columns(self, x: Tensor) -> Columns:
        """Return the columns of a predictions file for the encoded `x`, (rows, features)."""
        raise NotImplementedError

    def encode_features(self, rows: Any) -> Tensor:
        """Encode `rows` like the training table: (rows, features), one-hot and unscaled."""
        if isinstance(rows, str | os.PathLike) or hasattr(rows, "columns"):
            rows = encode_rows(rows, self.schema)
        elif not isinstance(rows, Tensor):
            rows = np.require(rows, np.float64, ["C", "W"])
        x, feature_count = torch.as_tensor(rows).to(self.inputs.fill), self.inputs.fill.shape[2]
        x = x.flatten(1) if x.dim() > 2 and list(x.shape[1:]) == self.schema.sample_shape else x
        if x.dim() != 2 or x.shape[1] != feature_count:
            raise InputError(f"rows must have shape (rows, {feature_count}); got {tuple(x.shape)}")
        if x.isinf().any():
            raise InputError(f"rows must have no infinite values; got {int(x.isinf().sum())}")
        return x

    def decode_labels(self, outputs: Tensor) -> Tensor:
        """Return the class or cluster indices, (rows,), for a result of `forward`."""
        raise NotImplementedError

    def to_module(self, labels: bool = False) -> nn.Module:
        """Return a copy on the CPU that maps encoded features to outputs, for any number of rows.

        The outputs are class probabilities, a regression's (rows, 1) predictions, fuzzy
        memberships, or the cluster indices of K-Means. With `labels`, they are the indices of the
        classes or clusters that `predict` selects.
        """
        return InferenceModule(self._copy_for_inference(), labels).cpu().eval()

    def export(
        self, path: str | os.PathLike[str], labels: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        """Write `to_module(labels)` to a `.pt2` or `.onnx` file that takes features of `dtype`."""
        sample_shape = self.schema.sample_shape or [self.inputs.fill.shape[2]]
        example = torch.ones(2, *sample_shape, dtype=dtype)
        export_module(self.to_module(labels), example, Path(path).expanduser())

    def _copy_for_inference(self) -> Predictor:
        return deepcopy(self)

    def save(self, path: Path) -> None:
        """Write the schema, tensors and metadata to `path`, for `load`."""
        state = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        metadata = {"outliers": self.inputs.outlier_policy, **self._get_metadata()}
        save_archive(path, {"schema": self.schema.to_dict(), "state": state, **metadata})

    def _get_metadata(self) -> dict[str, Any]:
        """Return the primitive values from which `load` constructs the module."""
        raise NotImplementedError


class NetworkPredictor(Predictor):
    """Averages the trials' networks or estimators, each with its own preprocessing.

    With a `decision` cost matrix, it predicts the class of minimum expected cost instead of the
    most probable class.
    """

    decision: Tensor | None

    def __init__(
        self,
        schema: Schema,
        inputs: Preprocessor,
        target: Target | None,
        ensemble: Any,
        model_config: dict[str, Any],
        decision: Tensor | None = None,
    ) -> None:
        super().__init__(schema, inputs)
        self.target, self.ensemble, self.model_config = target, ensemble, model_config
        self.register_buffer("decision", decision)

    def forward(self, x: Tensor, trial_mask: Tensor | None = None) -> Tensor:
        """Return the mean class probabilities or target values, (rows, outputs).

        Args:
            x: Encoded rows, (rows, features).
            trial_mask: The trials to average for each row, (trials, rows). By default, all.
        """
        outputs = self.ensemble(self.inputs(x).float())
        outputs = self.target.inverse_transform(outputs) if self.target else outputs.softmax(1)
        mask = outputs.sum(1, keepdim=True).isfinite()  # Exclude diverged trials.
        mask = mask if trial_mask is None else mask & trial_mask[:, None]
        return (outputs.where(mask, 0).sum(0) / mask.sum(0)).T

    def decode_labels(self, outputs: Tensor) -> Tensor:
        if self.target is not None:
            raise InputError("labels requires a classification model; got a regression model")
        return predict_classes(outputs, self.decision)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Return the class probabilities, (rows, classes), in the order of `schema.classes`."""
        if self.target is not None:
            raise InputError(
                "predict_proba requires a classification model; got a regression model"
            )
        return self._predict_in_blocks(self.encode_features(rows)).numpy(force=True)

    def predict_columns(self, x: Tensor, trial_mask: Tensor | None = None) -> Columns:
        """Return `prediction`, and `probability_CLASS` for each class. See `forward`."""
        mean_outputs, classes = self._predict_in_blocks(x, trial_mask), self.schema.classes
        outputs = mean_outputs.numpy(force=True)
        if not classes:
            return {"prediction": outputs[:, 0]}
        class_indices = self.decode_labels(mean_outputs).numpy(force=True)
        return {
            "prediction": Categorical(class_indices, classes),
            **{f"probability_{name}": outputs[:, index] for index, name in enumerate(classes)},
        }

    def _predict_in_blocks(self, x: Tensor, trial_mask: Tensor | None = None) -> Tensor:
        """Return `forward(x, trial_mask)`, with memory that does not grow with rows × trials."""
        trial_count, output_count = len(self.inputs.fill), len(self.schema.classes) or 1
        dtype = x.dtype if self.target else torch.float32
        mean_outputs = x.new_empty(len(x), output_count, dtype=dtype)

        def predict_block(rows: slice) -> None:
            mean_outputs[rows] = self(x[rows], None if trial_mask is None else trial_mask[:, rows])

        bytes_per_row = trial_count * 8 * (x.shape[1] + output_count)
        row_blocks = thread_pool.split_into_blocks(len(x), bytes_per_row, x.device)
        thread_pool.map_in_threads(
            predict_block, row_blocks, x.device, threaded=self.ensemble.is_feed_forward
        )
        return mean_outputs

    def _copy_for_inference(self) -> Predictor:
        if not isinstance(self.ensemble, Ensemble):
            raise InputError(
                "A scikit-learn model has no torch module. Its fitted estimators are in "
                "model.ensemble.estimators"
            )
        return deepcopy(self, {id(self.ensemble): NetworkStack(self.ensemble)})

    def _get_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "kind": "networks",
            "model": self.model_config,
            "squash": self.inputs.squash,
        }
        if isinstance(self.ensemble, EstimatorEnsemble):
            pickled = bytearray(pickle.dumps(self.ensemble.estimators))
            metadata |= {
                "kind": "estimators",
                "pickle": torch.frombuffer(pickled, dtype=torch.uint8),
            }
        return metadata


class ClusterPredictor(Predictor):
    """The cluster centers of all trials. Predictions use the trial with the lowest objective.

    Attributes:
        class_names: The class matched to each cluster of that trial. Empty for unlabeled data.
    """

    def __init__(
        self, schema: Schema, inputs: Preprocessor, clustering: Clustering, class_names: list[str]
    ) -> None:
        super().__init__(schema, inputs)
        self.clustering, self.class_names = clustering, class_names

    @property
    def centers(self) -> Tensor:
        """The best trial's centers in the units of the training file, (clusters, features)."""
        return self.inputs.inverse_transform(self.clustering.centers[self.clustering.best_trial])[0]

    def forward(self, x: Tensor) -> Tensor:
        """Return fuzzy memberships, (rows, clusters), or else the nearest centers, (rows,).

        It uses only operations that can be traced. `predict` is faster.
        """
        clustering = self.clustering
        centers = clustering.centers.index_select(0, clustering.objective.argmin(0, True))[0]
        x, centers = self.inputs(x)[0].to(centers.dtype).double(), centers.double()
        if clustering.metric == "cosine":
            x = x / x.square().sum(1, keepdim=True).sqrt()
        x, centers = x - centers.mean(0), centers - centers.mean(0)
        squared_distances = (x * x).sum(1, True) - 2 * x @ centers.T + (centers * centers).sum(1)
        if not isinstance(clustering, FuzzyCMeans):
            return squared_distances.argmin(1)
        logits = squared_distances.clamp(min=1e-30).log() / (1 - clustering.fuzzifier)
        return logits.softmax(1)

    def decode_labels(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1) if outputs.dim() == 2 else outputs

    def memberships(self, rows: Any) -> np.ndarray:
        """Return the Fuzzy C-Means memberships of `rows`, (rows, clusters)."""
        if not isinstance(self.clustering, FuzzyCMeans):
            raise InputError("memberships requires a model of method=fcm; got a hard clustering")
        scaled_x = self._scale_features(self.encode_features(rows))
        return self.clustering.memberships(scaled_x).numpy(force=True)

    def predict_columns(self, x: Tensor) -> Columns:
        """Return `prediction`, with `cluster` if it is a class, and `membership_INDEX` if fuzzy."""
        scaled_x = self._scale_features(x)
        cluster_indices = self.clustering.predict(scaled_x).numpy(force=True)
        columns: Columns = {"prediction": cluster_indices}
        if self.class_names:
            prediction = Categorical(cluster_indices, self.class_names)
            columns = {"prediction": prediction, "cluster": cluster_indices}
        if isinstance(self.clustering, FuzzyCMeans):
            memberships = self.clustering.memberships(scaled_x).float().numpy(force=True)
            columns |= {f"membership_{index}": column for index, column in enumerate(memberships.T)}
        return columns

    def _scale_features(self, x: Tensor) -> Tensor:
        return self.inputs.transform_table(x, self.clustering.centers.dtype)

    def _get_metadata(self) -> dict[str, Any]:
        return {
            "kind": "fuzzy" if isinstance(self.clustering, FuzzyCMeans) else "hard",
            "names": self.class_names,
            "metric": self.clustering.metric,
        }


def load(run: str | os.PathLike[str], trust_code: bool = False) -> Predictor:
    """Load the model of a run onto the CPU.

    Args:
        run: A run directory, or the path of its `model.pt`.
        trust_code: Whether to import a module class from outside swarmfit that the file names,
            or to unpickle scikit-learn estimators. If false, such a file raises `InputError`.
    """
    path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
    content = load_archive(path)
    try:
        if not trust_code:
            untrusted_imports = list_untrusted_imports({"model": content.get("model")})
            if content["kind"] == "estimators":
                untrusted_imports = ["pickled scikit-learn estimators"]
            require_trust(path, untrusted_imports, TRUST_OPTION)
        return _build_predictor(content).requires_grad_(False)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is not a swarmfit model, or is corrupt: {error}") from error


def _build_predictor(content: dict[str, Any]) -> Predictor:
    schema, state = Schema.from_dict(content["schema"]), content["state"]
    inputs = Preprocessor(
        *(state[f"inputs.{name}"] for name in BUFFER_NAMES), outlier_policy=content["outliers"]
    )
    inputs.unseen_codes = state.get("inputs.unseen_codes")
    predictor: Predictor
    if content["kind"] in ("networks", "estimators"):
        inputs.squash = content["squash"]
        trial_count, _, feature_count = inputs.fill.shape
        target = None
        if not schema.classes:
            buffers = (
                state[f"target.{name}"] for name in (*BUFFER_NAMES, *Target.EXTRA_BUFFER_NAMES)
            )
            target = Target(*buffers, outlier_policy=inputs.outlier_policy)
        ensemble: Ensemble | EstimatorEnsemble
        if content["kind"] == "estimators":
            estimators = pickle.loads(content["pickle"].numpy())
            ensemble = EstimatorEnsemble(estimators, len(schema.classes), target)
        else:
            shape = schema.sample_shape or [feature_count]
            module = models.build_model(shape, len(schema.classes) or 1, 0, content["model"])
            ensemble = Ensemble(module, trial_count, shape)
        predictor = NetworkPredictor(
            schema, inputs, target, ensemble, content["model"], state.get("decision")
        )
    else:
        trial_count, cluster_count, _ = state["clustering.centers"].shape
        clustering_class = FuzzyCMeans if content["kind"] == "fuzzy" else KMeans
        metric = content.get("metric", "euclidean")
        clustering = clustering_class(cluster_count, trial_count, metric=metric)
        predictor = ClusterPredictor(schema, inputs, clustering, content["names"])
    predictor.load_state_dict(state)
    return predictor
