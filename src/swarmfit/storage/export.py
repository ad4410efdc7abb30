"""Modules of plain torch operations that predict like a stored model, and their export."""

import logging
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from swarmfit.compute import process_state
from swarmfit.errors import InputError, require_choice
from swarmfit.network.ensemble import Ensemble

EXPORT_SUFFIXES = (".pt2", ".onnx")


class NetworkStack(nn.Module):
    """The trials of an `Ensemble` as separate modules, each with its own parameters."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self.sample_shape = ensemble.sample_shape
        self.networks = nn.ModuleList(deepcopy(ensemble.module) for _ in ensemble.weights)
        for network, weights in zip(self.networks, ensemble.weights.detach(), strict=True):
            for name, values in zip(
                ensemble.shapes, ensemble.unflatten_weights(weights), strict=True
            ):
                network.get_parameter(name).detach().copy_(values)

    def forward(self, x: Tensor) -> Tensor:
        """Map features, (trials, rows, features), to outputs, (trials, outputs, rows)."""
        x = x.unflatten(2, self.sample_shape) if self.sample_shape else x
        outputs = [network(x[trial]) for trial, network in enumerate(self.networks)]
        return torch.stack(outputs).unsqueeze(-1).flatten(2).transpose(1, 2)


class InferenceModule(nn.Module):
    """Calls `predictor` on samples of any floating-point dtype, and optionally decodes labels."""

    def __init__(self, predictor: nn.Module, labels: bool) -> None:
        super().__init__()
        self.predictor, self.labels = predictor, labels

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, features), or samples in their own shape, to the predictor's outputs."""
        outputs = self.predictor(x.flatten(1).double())
        return self.predictor.decode_labels(outputs) if self.labels else outputs  # type: ignore[operator]


def export_module(module: nn.Module, example: Tensor, path: Path) -> None:
    """Write `module` to `path`, in the format of its suffix, with a dynamic first axis.

    `example` is an input with at least 2 rows; torch would fix an axis of size 1.
    """
    require_choice("The suffix of path", path.suffix, EXPORT_SUFFIXES)
    if path.suffix == ".onnx" and not find_spec("onnxscript"):
        raise InputError("An .onnx export requires the onnx extra: pip install 'swarmfit[onnx]'")
    dynamic_shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:  # These contain the paths of the exporting machine.
        node.meta.pop("stack_trace", None)
    try:
        with TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            if path.suffix == ".pt2":
                torch.export.save(program, temporary_path)
            else:
                _save_onnx(program, dynamic_shapes, temporary_path)
            temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error


def _save_onnx(program: torch.export.ExportedProgram, dynamic_shapes: tuple, path: Path) -> None:
    with (  # The exporter reports on its own deprecations, and on rounding 1e300 to infinity.
        process_state.disable_logging(logging.WARNING),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.onnx.export(
            program,
            f=path,
            input_names=["features"],
            output_names=["outputs"],
            dynamic_shapes=dynamic_shapes,
            external_data=False,
            verbose=False,
        )
