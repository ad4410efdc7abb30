"""Tracing the torch calls that compute a loss from the parameters.

A closure runs once under `Tracer`. The trace can then be replayed under `torch.vmap` without the
closure's side effects, and without the computations that do not depend on the parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

type GeneratorStates = dict[torch.Generator, Tensor]
type TensorsById = dict[int, Tensor]
"""The replacements for traced tensors, keyed by the `id` of the traced tensor."""

# These functions neither read nor write a tensor's values.
UNTRACED_FUNCTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(torch.rand_like, torch.randn_like, torch.randint_like),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "grad")),
    *(Tensor.grad.__set__, Tensor.backward, torch.autograd.backward),  # type: ignore[union-attr]
}

# These functions fail on tensors that were computed with gradients disabled.
AUTOGRAD_FUNCTIONS = {
    *(Tensor.backward, Tensor.retain_grad, Tensor.register_hook),
    *(torch.autograd.backward, torch.autograd.grad),
}


class AutogradDisabledError(RuntimeError):
    """One of `AUTOGRAD_FUNCTIONS` failed in a closure that was called with gradients disabled."""


class TracedCall(NamedTuple):
    """A call of a torch function that depends on the parameters.

    Attributes:
        input_ids: The `id` of each argument that depends on the parameters.
        generator_states: The state of each tracked generator before the call.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    input_ids: set[int]
    generator_states: list[tuple[torch.Generator, Tensor]]


class GeneratorTracker(TorchFunctionMode):
    """A context that detects each `torch.Generator` that is passed to a torch function.

    It also raises `AutogradDisabledError`, which tells that failure apart from a closure's errors.

    Args:
        initial_states: Receives the state of each such generator before its first use.
    """

    def __init__(self, initial_states: GeneratorStates) -> None:
        super().__init__()
        self._initial_states = initial_states
        self._is_grad_enabled = torch.is_grad_enabled()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            # Unlike `isinstance`, this skips the slow metaclass hook of `torch.Generator`.
            if torch.Generator in type(argument).__mro__ and argument not in self._initial_states:
                self._initial_states[argument] = argument.get_state()
        try:
            return self._call_function(function, args, kwargs)
        except RuntimeError as error:
            if self._is_grad_enabled or function not in AUTOGRAD_FUNCTIONS:
                raise
            raise AutogradDisabledError(*error.args) from error

    def _call_function(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return function(*args, **kwargs)


class Tracer(GeneratorTracker):
    """A context that appends to `calls` each torch call that depends on `parameters`."""

    def __init__(self, parameters: list[Tensor], initial_states: GeneratorStates) -> None:
        super().__init__(initial_states)
        self.calls: list[TracedCall] = []
        self._dependent_ids = {*map(id, parameters)}

    def _call_function(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        argument_ids = map(id, iterate_tensors((*args, *kwargs.values())))
        input_ids = self._dependent_ids.intersection(argument_ids)
        is_identity = function is functional.dropout and not kwargs["training"]
        if not input_ids or is_identity or function in UNTRACED_FUNCTIONS:
            return function(*args, **kwargs)
        states = [(generator, generator.get_state()) for generator in self._initial_states]
        result = function(*args, **kwargs)
        self._dependent_ids.update(map(id, iterate_tensors([result])))
        self.calls.append(TracedCall(function, args, kwargs, result, input_ids, states))
        return result


def iterate_tensors(items: Sequence[Any]) -> Iterator[Tensor]:
    """Yield the tensors in `items`, including those in nested lists and tuples."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from iterate_tensors(item)
