"""The feed-forward network, and building it or a user-defined module from a config."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarmfit.compute.memory import require_memory
from swarmfit.errors import InputError, prefix_error_keys, require_choice, require_count
from swarmfit.import_policy import import_object

_SEED_LOCK = threading.RLock()

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "selu": functional.selu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "mish": functional.mish,
    "softplus": functional.softplus,
    "identity": torch.positive,
}


def apply_layers(layers: Sequence[Tensor], activations: Sequence[str], x: Tensor) -> Tensor:
    """Pass `x`, (..., features, rows), through layers of shape (..., outputs, inputs + 1)."""
    for index, layer in enumerate(layers):
        x = ACTIVATIONS[activations[index - 1]](x) if index else x
        x = layer[..., :-1] @ x + layer[..., -1:]
    return x


def build_model(
    sample_shape: Sequence[int], output_count: int, seed: int, spec: Mapping[str, Any]
) -> nn.Module:
    """Instantiate the module class `spec["_target_"]`, with the rest of `spec` as its arguments.

    `features`, `outputs`, `in_features`, `out_features`, `hidden` and `activation` are passed only
    if the class has parameters of those names. `seed` determines its random initialization.
    `sample_shape` is the shape of one input. `FeedForward` takes it flattened.
    """
    feature_count = prod(sample_shape)
    arguments = dict(spec)
    path = arguments.pop("_target_")
    module_class = import_object("model._target_", path)
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise InputError(f"model._target_ must name a torch.nn.Module class; got {path!r}")
    optional_arguments = {
        "features": feature_count,
        "outputs": output_count,
        "in_features": feature_count,  # The names that `nn.Linear` uses.
        "out_features": output_count,
        **{name: arguments.pop(name) for name in ("hidden", "activation") if name in spec},
    }
    parameters = signature(module_class).parameters
    arguments = {
        name: value for name, value in optional_arguments.items() if name in parameters
    } | arguments
    is_feed_forward = module_class is FeedForward
    if is_feed_forward:  # Other threads may be using the global generator.
        arguments["generator"] = torch.Generator().manual_seed(seed)
    try:
        seed_scope = nullcontext() if is_feed_forward else _seed_global_generator(seed)
        with seed_scope, prefix_error_keys("model"):
            module = module_class(**arguments).float().eval()
        x = torch.zeros(2, *sample_shape, dtype=torch.float32)
        outputs = module(x.flatten(1) if isinstance(module, FeedForward) else x).reshape(2, -1)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"model._target_: cannot run {path} on {feature_count} features of shape "
            f"{tuple(sample_shape)}: {error}"
        ) from error
    if outputs.shape[1] != output_count:
        raise InputError(
            f"model._target_: {path} returns {outputs.shape[1]} outputs per row; "
            f"expected {output_count}"
        )
    return module


@contextmanager
def _seed_global_generator(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which user-defined modules use, and restore it on exit."""
    with _SEED_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class FeedForward(nn.Module):
    """Fully connected layers, with `activation` after all but the last.

    A layer is one matrix, (outputs, inputs + 1), whose last column is the bias.

    Args:
        features, outputs: The input and output widths.
        hidden: The widths of the hidden layers.
    """

    def __init__(
        self,
        features: int,
        outputs: int,
        hidden: int | Sequence[int] = (20,),
        activation: str = "relu",
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        widths = list(hidden) if isinstance(hidden, Sequence) else [hidden]
        for width in widths:
            require_count("hidden", width)
        require_choice("activation", activation, ACTIVATIONS)
        self.activation = activation
        layer_widths = pairwise([features, *widths, outputs])
        shapes = [(fan_out, fan_in + 1) for fan_in, fan_out in layer_widths]
        require_memory(32 * sum(map(prod, shapes)), torch.device("cpu"), "Training this network")
        weights = (torch.randn(shape, generator=generator) / shape[1] ** 0.5 for shape in shapes)
        self.layers = nn.ParameterList(weights)

    @property
    def widths(self) -> list[int]:
        """The input width, followed by the output width of every layer."""
        return [self.layers[0].shape[1] - 1, *map(len, self.layers)]

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, features) to (rows, outputs)."""
        return self.forward_layers(list(self.layers), x.mT).mT

    def forward_layers(self, layers: Sequence[Tensor], x: Tensor) -> Tensor:
        """Pass `x`, (..., features, rows), through `layers`, which may have batch axes."""
        return apply_layers(layers, [self.activation] * (len(layers) - 1), x)
