"""Telling a rounding difference between vectorised and closure losses from a real difference.

No tolerance can do that alone: in a discontinuous loss, such as an error rate, one rounding error
flips a whole row. So a larger difference is accepted only if perturbing the particle's weights by
a rounding error changes its loss by a similar amount.
"""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from swarmfit.optim.vmap.graph import TracedGraph
from swarmfit.optim.vmap.rank_one import RankOneStack, Stack

ABSOLUTE_TOLERANCE = 1e-6  # Near 0, a cross-entropy has the absolute error of a float32 near 1.
MIN_RELATIVE_TOLERANCE = 1e-4
MIN_PERTURBATION = 1e-5  # Relative to each weight. It covers the error of a float32 dot product.
OFFSET_PERTURBATION_RATIO = 10
PERTURBATION_PAIR_COUNT = 8
TF32_EPSILON = 2**-10


def get_relative_tolerance(parameters: list[Tensor]) -> float:
    """Return the relative difference up to which two losses count as equal."""
    dtypes = {parameter.dtype for parameter in parameters}
    return max(MIN_RELATIVE_TOLERANCE, *(8 * torch.finfo(dtype).eps for dtype in dtypes))


def is_equal_up_to_rounding(
    graph: TracedGraph, stacks: Sequence[Stack], losses: Tensor, closure_losses: Tensor
) -> bool:
    """Return whether rounding explains the difference between the two losses of every particle.

    Args:
        graph: The trace that computed `losses`. The closure is not called.
        stacks: Each parameter's values, (particles, ...).
        losses: The vectorised losses, (particles,).
        closure_losses: The closure's losses, (particles,).
    """
    loss_pairs = torch.stack([_normalize_losses(losses), _normalize_losses(closure_losses)], 1)
    tolerance = get_relative_tolerance(graph.parameters)
    is_close = torch.isclose(loss_pairs[:, 0], loss_pairs[:, 1], tolerance, ABSOLUTE_TOLERANCE)
    return all(
        _is_rounding_difference(
            graph, [stack[index : index + 1] for stack in stacks], loss_pairs[index]
        )
        for index in (~is_close).nonzero()[:, 0].tolist()
    )


def _is_rounding_difference(graph: TracedGraph, values: list[Stack], loss_pair: Tensor) -> bool:
    """Return whether perturbations of one particle's `values` reproduce both of its losses."""
    epsilon = max(graph.epsilon, TF32_EPSILON if graph.parameters[0].is_cuda else 0)
    generator = torch.Generator().manual_seed(0)
    magnitude = max(MIN_PERTURBATION, 2 * epsilon)
    stacks = [_perturb_value(value, magnitude, generator) for value in values]
    perturbed_losses = _normalize_losses(graph.compute_losses(stacks))
    if _is_within_range(loss_pair, perturbed_losses):
        return True
    # The fast tanh saturates earlier than torch's, and no perturbation breaks the resulting ties.
    exact_losses = _normalize_losses(graph.compute_losses(stacks, use_exact_tanh=True))
    return _is_within_range(loss_pair, torch.cat([perturbed_losses, exact_losses]))


def _perturb_value(value: Stack, magnitude: float, generator: torch.Generator) -> Stack:
    """Return copies with relative noise, in opposite pairs, so that a near tie falls both ways."""
    if isinstance(value, RankOneStack):  # The offset is smaller than the weights.
        left, right = value.get_factors()
        rights = _perturb_tensor(right, OFFSET_PERTURBATION_RATIO * magnitude, generator)
        return RankOneStack(value.center, left.expand(len(rights), -1), rights, range(len(rights)))
    return _perturb_tensor(value, magnitude, generator)


def _perturb_tensor(value: Tensor, magnitude: float, generator: torch.Generator) -> Tensor:
    shape = (PERTURBATION_PAIR_COUNT, *value.shape[1:])
    noise = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    return value * (1 + magnitude * torch.cat([noise, -noise]).to(value.device))


def _is_within_range(losses: Tensor, samples: Tensor) -> bool:
    """Return whether `losses` lie in the range of `samples`, extended by its width at each end.

    The extension allows for combinations of flips that the samples miss.
    """
    finite_samples = samples[samples.isfinite()]
    width = finite_samples.max() - finite_samples.min() if len(finite_samples) else 0
    nearest = losses.clamp(samples.min() - width, samples.max() + width)
    return torch.allclose(losses, nearest, MIN_RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)


def _normalize_losses(losses: Tensor) -> Tensor:
    """Return float64 losses on the CPU. Non-finite ones all rank last, so they become `inf`."""
    return losses.cpu().double().nan_to_num(inf, inf, inf)
