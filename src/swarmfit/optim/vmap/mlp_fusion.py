"""Matching an MLP at the start of a trace, so that a backend can run it as one kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from swarmfit.backends import select_backend
from swarmfit.backends.interface import Batch, MLPSpec
from swarmfit.backends.losses import LOSSES
from swarmfit.models import ACTIVATIONS
from swarmfit.optim.vmap.tracer import TensorsById, TracedCall, iterate_tensors

ACTIVATION_NAMES = {
    getattr(namespace, name): name
    for name in ACTIVATIONS
    for namespace in (functional, torch, Tensor)
    if hasattr(namespace, name)
}
DEFAULT_ACTIVATION_OPTIONS = {"negative_slope": 0.01, "alpha": 1, "approximate": "none"}
DEFAULT_LOSS_OPTIONS = {
    "reduction": "mean",
    "label_smoothing": 0,
    "size_average": None,
    "reduce": None,
}


class FusedMLP:
    """Linear layers with activations between them, and optionally their mean cross-entropy.

    Attributes:
        calls: The traced calls that it replaces. Later calls use only the last one's result.
    """

    def __init__(self, calls: list[TracedCall]) -> None:
        self.calls, self._layers = calls, calls[::2]
        x, self._has_loss = calls[0].args[0].detach(), len(calls) % 2 == 0
        widths = x.shape[1], *(len(layer.args[1]) for layer in self._layers)
        activations = tuple(ACTIVATION_NAMES[call.function] for call in calls[1:-1:2])
        self._spec = MLPSpec(widths, activations)
        row_weights = x.new_full((1, len(x)), 1 / len(x))
        target = calls[-1].args[1][None] if self._has_loss else row_weights  # Unused without loss.
        self._network = select_backend(x).prepare_network(
            self._spec, LOSSES["cross_entropy"], Batch(x[None], target, row_weights)
        )

    @classmethod
    def from_leading_calls(cls, calls: list[TracedCall]) -> FusedMLP | None:
        """Return the longest fusable prefix of `calls`, or `None` if there is none."""
        if not calls or not _is_linear(calls[0]) or id(calls[0].args[0]) in calls[0].input_ids:
            return None

        def is_chained(index: int) -> bool:
            args = calls[index].args if index < len(calls) else ()
            return bool(args) and args[0] is calls[index - 1].result

        end = 1
        while is_chained(end) and is_chained(end + 1):
            if not (_is_activation(calls[end]) and _is_linear(calls[end + 1])):
                break
            end += 2
        end += is_chained(end) and _is_mean_cross_entropy(calls[end])
        intermediate_ids = {id(call.result) for call in calls[: end - 1]}
        if any(call.input_ids & intermediate_ids for call in calls[end:]):
            return None
        return cls(calls[:end])

    def compute_results(self, values: TensorsById, particle_count: int) -> Tensor:
        """Return the last call's result, (particles, ...), given the stacked parameter `values`."""
        x, spec = self._network.batch.x, self._spec
        position = x.new_empty(1, particle_count, sum(spec.layer_sizes))
        for layer, chunk in zip(self._layers, position[0].split(spec.layer_sizes, 1), strict=True):
            tensors = iterate_tensors(layer.args[1:])
            weight, *bias = (values.get(id(tensor), tensor) for tensor in tensors)
            matrix = chunk.view(particle_count, weight.shape[-2], -1)
            matrix[..., :-1], matrix[..., -1] = weight, bias[0] if bias else 0
        if self._has_loss:
            return self._network.compute_sums(position)[0, :, 0].float()
        return self._network.compute_outputs(position)[0].mT


def _is_linear(call: TracedCall) -> bool:
    if call.function is not functional.linear or call.kwargs:
        return False
    x, weight, *biases = iterate_tensors(call.args)
    return (
        x.dim() == weight.dim() == 2
        and all(bias.shape == weight.shape[:1] for bias in biases)
        and x.layout == weight.layout == torch.strided
        and x.dtype == call.result.dtype == torch.float32
        and x.numel() * len(weight) > 0
    )


def _is_activation(call: TracedCall) -> bool:
    options = {name: value for name, value in call.kwargs.items() if name != "inplace"}
    return (
        call.function in ACTIVATION_NAMES
        and options.items() <= DEFAULT_ACTIVATION_OPTIONS.items()
        and call.args[1:] in ((), (1, 20))  # `nn.Softplus` passes beta and threshold by position.
    )


def _is_mean_cross_entropy(call: TracedCall) -> bool:
    if call.function is not functional.cross_entropy or len(call.input_ids) > 1:
        return False
    target, options = call.args[1], call.kwargs
    return (
        options["weight"] is None
        and DEFAULT_LOSS_OPTIONS.items() <= options.items()
        and target.dtype == torch.int64
        and options["ignore_index"] < 0 <= int(target.min())
    )
