"""Finding the layers in a trace, and sampling the inputs that each weight receives."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarmfit.optim.vmap.tracer import TracedCall, iterate_tensors

MAX_ROW_COUNT = 128
MAX_CALL_COUNT = 32  # A policy or a recurrent layer may be called thousands of times.
LAYER_FUNCTIONS = {
    *(functional.linear, functional.embedding),
    *(functional.conv1d, functional.conv2d, functional.conv3d),
}


class Layer(NamedTuple):
    """What a weight was applied to.

    Attributes:
        inputs: A sample of input rows or patches, (rows, fan-in), or all of an embedding's indices.
        bias_index: The index of the bias among the parameters, if it is one of them.
    """

    inputs: Tensor
    bias_index: int | None


def find_layers(
    parameters: list[Tensor], calls: list[TracedCall], generator: torch.Generator
) -> dict[int, Layer]:
    """Return the layer of each parameter that `calls` use as a weight, by the parameter's index.

    A weight may be transformed first, as by a quantizer.
    """
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    sources: dict[int, int | None] = {**indices}  # The only parameter that a tensor depends on.
    calls_by_index = defaultdict(list)
    for call in calls:
        if call.function in LAYER_FUNCTIONS and len(call.args) > 1:
            index = sources.get(id(call.args[1]))
            if index is not None and _has_full_fan_in(call, parameters[index]):
                calls_by_index[index].append(call)
        elif len(call_sources := {sources.get(key) for key in call.input_ids}) == 1:
            for result in iterate_tensors([call.result]):
                sources.setdefault(id(result), *call_sources)
    layers = {}
    for index, layer_calls in calls_by_index.items():
        first_call = layer_calls[0]
        layer_calls = [call for call in layer_calls if call.function is first_call.function]
        bias = first_call.args[2] if len(first_call.args) > 2 else None
        layers[index] = Layer(_sample_inputs(layer_calls, generator), indices.get(id(bias)))
    return layers


def _has_full_fan_in(call: TracedCall, parameter: Tensor) -> bool:
    """Return whether all units of `call` have the same inputs, and its weight is `parameter`'s."""
    x, weight = call.args[:2]
    if weight.shape != parameter.shape or weight.dim() < 2 or not x.numel():
        return False
    if x.layout != torch.strided or x.is_nested:
        return False
    sizes = zip(x.shape[2:], weight.shape[2:], strict=False)
    return weight.dim() == 2 or (
        x.dim() == weight.dim()
        and x.shape[1] == weight.shape[1]
        and all(size >= kernel_size for size, kernel_size in sizes)
    )


def _sample_inputs(calls: list[TracedCall], generator: torch.Generator) -> Tensor:
    if calls[0].function is functional.embedding:
        return torch.cat([call.args[0].flatten() for call in calls])
    calls = calls[:: -(-len(calls) // MAX_CALL_COUNT)]
    samples = [_sample_rows(call, MAX_ROW_COUNT // len(calls), generator) for call in calls]
    return (torch.cat(samples) if len(samples) > 1 else samples[0]).detach()


def _sample_rows(call: TracedCall, row_count: int, generator: torch.Generator) -> Tensor:
    x, weight = call.args[:2]
    if weight.dim() == 2:
        x = x.reshape(-1, x.shape[-1])
        if len(x) <= row_count:
            return x
    else:  # A view of all patches: (images, *positions, channels, *kernel).
        for axis, kernel_size in enumerate(weight.shape[2:], 2):
            x = x.unfold(axis, kernel_size, 1)
        x = x.movedim(1, weight.dim() - 1)
    sizes = x.shape[: weight.dim() - 1]
    index = [torch.randint(size, (row_count,), generator=generator, device="cpu") for size in sizes]
    return x[*index].flatten(1)
