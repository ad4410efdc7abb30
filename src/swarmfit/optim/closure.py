"""Calling a closure for many particles with the side effects of a single call."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode  # Documented under this private path.

from swarmfit.compute.process_state import SharedContext
from swarmfit.errors import InputError
from swarmfit.optim.vmap.tracer import AutogradDisabledError, GeneratorStates, GeneratorTracker

type Closure = Callable[[], Any]

_FORCE_EAGER = SharedContext(lambda: torch.compiler.set_stance("force_eager"))


class ClosureRunner:
    """Runs each call of a closure from the state in which the first call started.

    That state is torch's random generators and the buffers of the modules that the closure runs.
    All particles therefore get the same dropout mask, and only the last call advances the
    generators and updates BatchNorm's statistics.

    Args:
        default_generators: The generators that the closure may draw from implicitly.
        needs_autograd: Whether the closure is known to need gradients, as for `backward()`.

    Attributes:
        generator_states: The initial state of each generator that the closure draws from.
        modules: The modules that the first call ran and their submodules, as an ordered set.
    """

    def __init__(self, default_generators: list[torch.Generator], needs_autograd: bool) -> None:
        self.needs_autograd = needs_autograd
        self.generator_states: GeneratorStates = {}
        self.modules: dict[nn.Module, None] = {}
        self._default_generators = default_generators
        self._saved_buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        self._thread_id = get_ident()

    def run_first_call(self, closure: Closure) -> Tensor:
        """Return the loss, and detect the state that `closure` changes.

        `closure` must run under a `GeneratorTracker` of `generator_states`. It runs uncompiled,
        because compiled code would hide the changes.
        """
        initial_states = _get_generator_states(self._default_generators)
        with _FORCE_EAGER, register_module_forward_pre_hook(self._save_buffers):
            loss = self._compute_loss_detecting_autograd(closure)
            if advanced_generators := _find_advanced_generators(initial_states):
                # Another thread may have advanced them.
                with _DrawDetector(self._default_generators) as detector:
                    self.compute_loss(closure)
                for generator in advanced_generators:
                    if generator in detector.used_generators:
                        self.generator_states[generator] = initial_states[generator]
                loss = self.compute_loss(closure)
        self._saved_buffers = [
            (module, name, buffer, saved_value)
            for module, name, buffer, saved_value in self._saved_buffers
            if getattr(module, name) is not buffer or not buffer.equal(saved_value)
        ]
        return loss

    def compute_eager_loss(self, closure: Closure) -> Tensor:
        """Return the loss of `closure` run uncompiled, which rounds as `run_first_call` does."""
        if any(isinstance(module, nn.MultiheadAttention) for module in self.modules):
            # Any torch function mode, such as that of the first call, disables its fused kernel.
            closure = partial(call_with_tracking, closure, {})
        with _FORCE_EAGER:
            return self.compute_loss(closure)

    def compute_loss(self, closure: Closure) -> Tensor:
        """Return the scalar loss at the current parameter values."""
        self.restore_state()
        torch.clear_autocast_cache()  # It holds casts of the previous particle's weights.
        if self.needs_autograd:
            with torch.enable_grad():
                return _convert_to_loss(closure()).detach()
        return _convert_to_loss(closure())

    def restore_state(self) -> None:
        """Reset the generators and buffers to their state before the first call."""
        for generator, state in self.generator_states.items():
            generator.set_state(state)
        for module, name, buffer, saved_value in self._saved_buffers:
            setattr(module, name, buffer.copy_(saved_value))

    def _compute_loss_detecting_autograd(self, closure: Closure) -> Tensor:
        """Enable gradients only on demand: they cost time, and make `.numpy()` fail."""
        with suppress(AutogradDisabledError):
            return self.compute_loss(closure)
        self.needs_autograd = True
        return self.compute_loss(closure)

    def _save_buffers(self, module: nn.Module, inputs: object) -> None:
        if module in self.modules or get_ident() != self._thread_id:
            return
        for submodule in module.modules():
            if submodule in self.modules:
                continue
            self.modules[submodule] = None
            for name, buffer in submodule.named_buffers(recurse=False, remove_duplicate=False):
                if buffer.layout == torch.strided:
                    self._saved_buffers.append((submodule, name, buffer, buffer.detach().clone()))


class _DrawDetector(TorchDispatchMode):
    """Collects in `used_generators` those of `generators` that this thread draws from."""

    def __init__(self, generators: list[torch.Generator]) -> None:
        super().__init__()
        self.generators, self.used_generators = generators, list[torch.Generator]()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        initial_states = _get_generator_states(self.generators if is_random else [])
        result = function(*args, **kwargs or {})
        self.used_generators += _find_advanced_generators(initial_states)
        return result


def call_with_tracking(closure: Closure, initial_states: GeneratorStates) -> Any:
    """Call `closure`, and add the generators that it passes to torch to `initial_states`."""
    with GeneratorTracker(initial_states):
        return closure()


def get_default_generators(devices: set[torch.device]) -> list[torch.Generator]:
    """Return torch's default generators for the CPU and for the CUDA devices in `devices`."""
    cuda_generators = [
        torch.cuda.default_generators[device.index] for device in devices if device.type == "cuda"
    ]
    return [torch.default_generator, *cuda_generators]


def _get_generator_states(generators: list[torch.Generator]) -> GeneratorStates:
    return {generator: generator.get_state() for generator in generators}


def _find_advanced_generators(initial_states: GeneratorStates) -> list[torch.Generator]:
    return [
        generator
        for generator, state in initial_states.items()
        if not generator.get_state().equal(state)
    ]


def _convert_to_loss(value: Any) -> Tensor:
    """Copy a closure's result into a scalar tensor."""
    try:
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64)
        # A view of a parameter, such as `x[0]`, would change with the next particle.
        return (value.reshape(()) if value.dim() else value).clone()
    except TypeError, ValueError, RuntimeError:
        received = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise InputError(f"closure must return a scalar loss; got {received}") from None
