"""Drawing the factors of the particles' rank-1 offsets.

An offset is scaled by its effect on the layer's output, so one spread suits all layers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from swarmfit.optim.low_rank.layers import Layer
from swarmfit.optim.vmap.rank_one import Factors

MIN_SCALE = 0.3  # It lets a layer that was initialized to zero move.
SHIFT_RATIO = 0.3  # The offset of a unit's mean output, relative to that of its variation.
# Input directions with more than this multiple of a row's mean variance are drawn equally often.
WHITENING_THRESHOLD = 4


@dataclass
class OffsetSampler:
    """Draws `pair_count` offsets of each parameter, with a relative size of `spread`.

    Attributes:
        max_scales: The scale of each parameter at its first draw, or 1 if that is more, by index
            and kind of draw. Without this limit, noise would grow with the weights that it grows.
    """

    pair_count: int
    spread: float
    max_scales: dict[str, float]
    generator: torch.Generator

    def draw_factors(self, centers: list[Tensor], layers: dict[int, Layer]) -> list[Factors]:
        """Return the factors of each of `centers`. Those in `layers` follow the layer's inputs."""
        factors: dict[int, Factors] = {}
        for index, layer in layers.items():
            if layer.inputs.is_floating_point():
                factors |= self._draw_for_layer(index, centers[index], layer)
            else:
                left, right = self._draw_isotropic(index, centers[index])
                is_used = left.new_zeros(left.shape[1]).index_fill_(0, layer.inputs.long(), 1)
                factors[index] = Factors(left.mul_(is_used), right)
        return [
            factors.get(index) or self._draw_isotropic(index, center)
            for index, center in enumerate(centers)
        ]

    def _draw_isotropic(self, index: int, center: Tensor) -> Factors:
        """Return an offset of `spread` times the weights' root mean square."""
        unit_count = len(center) if center.dim() else 1
        fan_in = center.numel() // unit_count
        gain = torch.linalg.vector_norm(center) / unit_count**0.5
        scale = self._limit_scale(f"weights {index}", gain) / fan_in**0.5
        right = self._draw(center, fan_in) if fan_in > 1 else center.new_ones(self.pair_count, 1)
        return Factors(self._draw(center, unit_count), right.mul_(scale))

    def _draw_for_layer(self, index: int, center: Tensor, layer: Layer) -> dict[int, Factors]:
        """Return offsets in the span of the layer's inputs, since no others change its outputs."""
        rows = layer.inputs.to(center).nan_to_num(0, 0, 0)
        mean = rows.mean(0)
        rows -= mean
        gram, mean_square = rows @ rows.T, mean @ mean
        # The last terms keep rounding errors from being amplified where the input is constant.
        epsilon = 1e-8 * mean_square + 1e-20
        regularized = gram.clone()
        regularized.diagonal().add_(WHITENING_THRESHOLD * gram.diagonal().mean() + epsilon)
        factor = torch.linalg.cholesky_ex(regularized).L
        noise = self._draw(center, len(rows))
        mixture = torch.linalg.solve_triangular(factor, noise, upper=False, left=False)

        output_deviation = _compute_rms(rows @ center.flatten(1).T)
        scale = self._limit_scale(f"outputs {index}", output_deviation)
        mixture *= scale / (_compute_rms(mixture @ gram) + epsilon.sqrt() + 1e-6)
        left, right = self._draw(center, len(center)), mixture @ rows
        shift = SHIFT_RATIO * scale * self._draw(center, 1) - right @ mean[:, None]
        if layer.bias_index is not None and len(rows) > 1:
            return {index: Factors(left, right), layer.bias_index: Factors(left, shift)}
        direction = mean / (mean_square + gram.diagonal().mean() / len(rows) + 1e-12)
        return {index: Factors(left, right.addcmul_(shift, direction))}

    def _limit_scale(self, key: str, scale: Tensor) -> Tensor:
        if key not in self.max_scales:
            self.max_scales[key] = max(1, float(scale))
        return self.spread * scale.clamp(MIN_SCALE, self.max_scales[key])

    def _draw(self, template: Tensor, size: int) -> Tensor:
        """Return normal noise, (pairs, size), which is the same on every device."""
        options = {"generator": self.generator, "device": "cpu", "dtype": torch.float32}
        return torch.randn(self.pair_count, size, **options).to(template)  # type: ignore[call-overload]


def _compute_rms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor) / tensor.numel() ** 0.5
