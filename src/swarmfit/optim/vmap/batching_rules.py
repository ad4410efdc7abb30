"""Equivalents of common torch functions that are faster, or only work, under `torch.vmap`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

type BatchingRules = dict[Callable[..., Any], Callable[..., Any]]


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Put the row axis last in memory, so that a first layer is one matmul for all particles."""
    if input.dim() != 2 or weight.dim() != 2:
        return functional.linear(input, weight, bias)
    product = weight @ input.T
    return (product if bias is None else product + bias.unsqueeze(-1)).T


def _apply_tanh(input: Tensor) -> Tensor:
    """Use torch's sigmoid, which is six times as fast as its tanh on some CPUs."""
    if input.is_cpu and input.dtype == torch.float32:
        return (input + input).sigmoid_().mul_(2).sub_(1)
    return input.tanh()


def _compute_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Transpose the logits, because softmax is slow along a short last axis."""
    if input.dim() == 2 and target.dim() == 1 and options["reduction"] != "none":
        input, target = input.T.unsqueeze(0), target.unsqueeze(0)
    return functional.cross_entropy(input, target, **options)


def _compute_argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, axis: int | None = None
) -> Tensor:
    """Use `max`, which gives the same indices and is much faster along any axis but the last."""
    dim = axis if dim is None else dim
    return input.argmax(keepdim=keepdim) if dim is None else input.max(dim, keepdim).indices


def _apply_max_pool2d(
    input: Tensor, kernel_size: Any, stride: Any = None, **options: Any
) -> Tensor:
    """Reduce over windows, because torch's pooling also computes indices, element by element."""
    default_options = {"padding": 0, "dilation": 1, "ceil_mode": False}
    is_square = isinstance(kernel_size, int) and isinstance(stride, int | None)
    if not (input.is_cpu and is_square and default_options.items() <= options.items()):
        return functional.max_pool2d(input, kernel_size, stride, **options)
    for axis in (-2, -1):
        windows = input.unfold(axis, kernel_size, stride or kernel_size)
        input = reduce(torch.maximum, windows.unbind(-1))
    return input


class _GroupedConv2d(torch.autograd.Function):
    """One grouped convolution over the channels of all particles, in channels-last layout.

    Pooling and activations then run along long contiguous spans, whatever the image size.
    """

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return functional.conv2d(*arguments)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        x, weight, bias, stride, padding, dilation, groups = arguments
        particle_count = info.batch_size

        def merge_particle_axis(tensor: Tensor, axis: int | None, channel_axis: int = 0) -> Tensor:
            batched = tensor.expand(particle_count, *tensor.shape) if axis is None else tensor
            return batched.movedim(axis or 0, channel_axis).flatten(channel_axis, channel_axis + 1)

        if axes[0] is not None or groups > 1:
            x, groups = merge_particle_axis(x, axes[0], channel_axis=1), groups * particle_count
        weight = merge_particle_axis(weight, axes[1])
        bias = None if bias is None else merge_particle_axis(bias, axes[2])
        x = x.to(memory_format=torch.channels_last)
        result = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return result.unflatten(1, (particle_count, -1)), 1


def _apply_conv2d(*arguments: Any, **options: Any) -> Tensor:
    if options or len(arguments) < 7 or arguments[0].dim() != 4:  # `nn.Conv2d` passes all seven.
        return functional.conv2d(*arguments, **options)
    return _GroupedConv2d.apply(*arguments)


def _apply_batch_norm(
    input: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any
) -> Tensor:
    """Omit the running statistics in training mode, where particles would only overwrite them."""
    if options["training"]:
        mean = variance = None
    return functional.batch_norm(input, mean, variance, **options)


def _apply_dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Apply one mask to all particles, drawn in the element order of a contiguous tensor."""
    ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
    return input * functional.dropout(ones, p, training)


BATCHING_RULES: BatchingRules = {
    functional.linear: _apply_linear,
    torch.tanh: _apply_tanh,
    Tensor.tanh: _apply_tanh,
    functional.cross_entropy: _compute_cross_entropy,
    torch.argmax: _compute_argmax,
    Tensor.argmax: _compute_argmax,
    functional.conv2d: _apply_conv2d,
    functional.max_pool2d: _apply_max_pool2d,
    functional.batch_norm: _apply_batch_norm,
    functional.dropout: _apply_dropout,
    Tensor.view: Tensor.reshape,  # The rules above return non-contiguous tensors.
}
EXACT_TANH_RULES: BatchingRules = {
    function: rule for function, rule in BATCHING_RULES.items() if rule is not _apply_tanh
}
