"""Particles that are rank-1 offsets from one tensor, and a graph that rarely materializes them.

A linear layer's output is then the center's, which all particles share, plus a rank-1 correction.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarmfit.optim.vmap.graph import TracedGraph
from swarmfit.optim.vmap.tracer import TracedCall


class Factors(NamedTuple):
    """The offset `outer(left, right)` of a parameter that is viewed as (shape[0], the rest)."""

    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class RankOneStack:
    """One parameter's values in several particles. It is sliced like a tensor, (particles, ...).

    With `n` pairs, particle `i` is `center + outer(left[i], right[i])`, and particle `n + i` is its
    mirror image in `center`.

    Attributes:
        left, right: (pairs, center.shape[0]) and (pairs, the rest).
        particles: The indices of the particles that this stack holds.
    """

    center: Tensor
    left: Tensor
    right: Tensor
    particles: range

    def __len__(self) -> int:
        return len(self.particles)

    def __getitem__(self, index: slice) -> RankOneStack:
        return replace(self, particles=self.particles[index])

    def to(self, other: Tensor) -> RankOneStack:
        """Return this stack with the dtype and device of `other`."""
        center, left, right = (tensor.to(other) for tensor in (self.center, self.left, self.right))
        return RankOneStack(center, left, right, self.particles)

    def write_particle(self, index: int, parameter: Tensor) -> None:
        """Write the value of particle `index` into `parameter`, with no temporary copy."""
        is_mirrored, pair = divmod(self.particles[index], len(self.left))
        shape = self.center.shape
        left = self.left[pair].view(shape[:1] + (1,) * (len(shape) - 1))
        right, sign = self.right[pair].view(shape[1:]), -1 if is_mirrored else 1
        torch.addcmul(self.center, left, right, value=sign, out=parameter.detach())

    def compute_squared_norms(self) -> Tensor:
        """Return each particle's sum of squares, (particles,), in float64."""
        left, right, matrix = self.left, self.right, self.center.view(self.left.shape[1], -1)
        cross_terms = self.select_pairs(2 * ((left @ matrix) * right).sum(1), True)
        offset_terms = self.select_pairs(left.square().sum(1) * right.square().sum(1))
        center_term = torch.linalg.vector_norm(matrix).cpu().double() ** 2
        return center_term + (cross_terms + offset_terms).cpu().double()

    def select_pairs(self, values: Tensor, is_signed: bool = False) -> Tensor:
        """Return each particle's row of `values`, (pairs, ...), negated if mirrored and signed."""
        particles, pair_count = self.particles, len(values)
        upper = particles[len(range(particles.start, pair_count, particles.step)) :]
        mirrored = values[upper.start - pair_count : max(0, upper.stop - pair_count) : upper.step]
        direct = values[particles.start : particles.stop : particles.step]
        return torch.cat([direct, -mirrored if is_signed else mirrored])

    def get_factors(self) -> Factors:
        """Return each particle's factors, (particles, ...)."""
        return Factors(self.select_pairs(self.left, True), self.select_pairs(self.right))

    def materialize(self) -> Tensor:
        """Return the particles' values, (particles, ...)."""
        left, right = self.get_factors()
        matrix = self.center.reshape(left.shape[1], -1)
        return matrix.addcmul(left[:, :, None], right[:, None]).view(-1, *self.center.shape)


type Stack = Tensor | RankOneStack
"""One parameter's values in each particle."""


class RankOneGraph(TracedGraph):
    """Evaluates `RankOneStack`s, and materializes a parameter only where that is cheaper."""

    def _plan_calls(self) -> tuple[list[TracedCall], list[Any]]:
        parameter_ids = {*map(id, self.parameters)}
        self._leading_calls, replayed_calls = list[TracedCall](), list[TracedCall]()
        for call in self.calls:
            is_leading = _get_weight_id(
                call
            ) in parameter_ids and call.input_ids <= parameter_ids - {id(call.args[0])}
            (self._leading_calls if is_leading else replayed_calls).append(call)

        # A weight stays factored if it is larger than the activations, and has no other use.
        use_counts = Counter(key for call in replayed_calls for key in call.input_ids)
        factored_counts = Counter(map(_get_weight_id, filter(_is_weight_large, replayed_calls)))
        self._factored_ids = {
            key for key in parameter_ids if factored_counts[key] == use_counts[key] > 0
        }
        self._dense_ids = parameter_ids & {*use_counts, id(self._loss)} - self._factored_ids
        self._centers: dict[int, Tensor] = {}
        for index, call in enumerate(replayed_calls):
            if (key := _get_weight_id(call)) in self._factored_ids:
                function = partial(_FACTORED_LAYERS[call.function], self._centers, key)
                replayed_calls[index] = call._replace(function=function)
        dense_parameters = [value for value in self.parameters if id(value) in self._dense_ids]
        return replayed_calls, [*dense_parameters, *(call.result for call in self.calls)]

    def _prepare_stacks(self, stacks: Sequence[Any]) -> Callable[[slice], dict[int, Any]]:
        stacks_by_id = {
            id(parameter): stack.to(parameter)
            for parameter, stack in zip(self.parameters, stacks, strict=True)
        }
        self._centers.update({key: stack.center for key, stack in stacks_by_id.items()})
        leading_layers = {
            id(call.result): _prepare_leading_layer(call, stacks_by_id)
            for call in self._leading_calls
        }

        def get_values(block: slice) -> dict[int, Any]:
            return (
                {key: stacks_by_id[key][block].materialize() for key in self._dense_ids}
                | {key: stacks_by_id[key][block].get_factors() for key in self._factored_ids}
                | {key: compute_outputs(block) for key, compute_outputs in leading_layers.items()}
            )

        return get_values


def _get_weight_id(call: TracedCall) -> int | None:
    """Return the `id` of the weight if `call` is a layer that has a factored form."""
    if call.function not in _FACTORED_LAYERS or len(call.args) < 2 or call.args[1].dim() != 2:
        return None
    has_options = call.kwargs.get("max_norm") is not None or "bias" in call.kwargs
    return None if has_options or call.result.dtype != call.args[1].dtype else id(call.args[1])


def _is_weight_large(call: TracedCall) -> bool:
    return bool(_get_weight_id(call)) and (
        call.args[1].numel() > call.args[0].numel() + call.result.numel()
    )


def _prepare_leading_layer(
    call: TracedCall, stacks: dict[int, RankOneStack]
) -> Callable[[slice], Tensor]:
    """Return a function that computes a block's outputs of a layer whose input is shared."""
    x, weight = call.args[0], stacks[id(call.args[1])]
    if call.function is functional.embedding:
        center = functional.embedding(x.flatten(), weight.center)
        row_factors, unit_factors = weight.left[:, x.flatten()], weight.right
        bias_stack = None
    else:
        bias = call.args[2] if len(call.args) > 2 else None
        bias_stack, rows = stacks.get(id(bias)), x.reshape(-1, x.shape[-1])
        center = functional.linear(rows, weight.center, bias_stack.center if bias_stack else bias)
        row_factors, unit_factors = weight.right @ rows.T, weight.left
        if bias_stack and bias_stack.left is weight.left:
            row_factors, bias_stack = row_factors + bias_stack.right, None
    center = center.T.contiguous()  # With the rows last, the next layer is a plain product.

    def compute_outputs(block: slice) -> Tensor:
        select_pairs = weight[block].select_pairs
        outputs = center.addcmul(
            select_pairs(unit_factors, True)[:, :, None], select_pairs(row_factors)[:, None]
        )
        if bias_stack:
            outputs += torch.mul(*bias_stack[block].get_factors())[:, :, None]
        return outputs.mT.reshape(-1, *call.result.shape)

    return compute_outputs


def _apply_linear(
    centers: dict[int, Tensor], key: int, x: Tensor, weight: Factors, bias: Tensor | None = None
) -> Tensor:
    outputs = functional.linear(x, centers[key])
    outputs = outputs.addcmul((x @ weight.right)[..., None], weight.left)
    return outputs if bias is None else outputs.add_(bias)


def _apply_embedding(
    centers: dict[int, Tensor], key: int, indices: Tensor, weight: Factors, **_: Any
) -> Tensor:
    rows = functional.embedding(indices, centers[key])
    return rows.addcmul(weight.left[indices][..., None], weight.right)


_FACTORED_LAYERS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: _apply_linear,
    functional.embedding: _apply_embedding,
}
