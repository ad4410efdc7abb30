"""Evaluating all particles with a closure that computes the loss of the current parameters.

An evaluator lasts for one step. It takes the particles as `stacks`: one tensor, (particles, ...),
or one `RankOneStack`, for each parameter.
"""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import isclose
from typing import Any

import torch
from torch import Tensor

from swarmfit.compute.process_pool import Workers, get_chunk_count, map_with_workers
from swarmfit.compute.thread_pool import split_range
from swarmfit.errors import InputError, SwarmfitWarning
from swarmfit.optim.closure import (
    Closure,
    ClosureRunner,
    call_with_tracking,
    get_default_generators,
)
from swarmfit.optim.replicas import Replicas, find_replicas
from swarmfit.optim.scoring import ClosureCache
from swarmfit.optim.vmap.graph import TracedGraph, VmapError, get_trace_key
from swarmfit.optim.vmap.rank_one import RankOneGraph, RankOneStack, Stack
from swarmfit.optim.vmap.tracer import TracedCall, Tracer
from swarmfit.optim.vmap.verification import (
    ABSOLUTE_TOLERANCE,
    get_relative_tolerance,
    is_equal_up_to_rounding,
)

VERIFICATION_PARTICLE_COUNT = 7  # The minimum sample whose vectorised losses are verified.
VERIFICATION_INTERVAL = 20  # In steps.
FAILED, UNVERIFIED, VERIFIED = range(3)  # The statuses of vectorised losses, worst first.


class SequentialEvaluator:
    """Copies each particle into `parameters` in turn, and calls `closure`.

    Attributes:
        calls: The latest trace of the closure.
    """

    calls: list[TracedCall]

    def __init__(self, closure: Closure, parameters: list[Tensor], cache: ClosureCache) -> None:
        self.closure, self.parameters, self.cache = closure, parameters, cache
        generators = get_default_generators({parameter.device for parameter in parameters})
        self.runner = ClosureRunner(generators, cache.needs_autograd)
        self.replicas: Replicas | None = None

    def compute_initial_loss(self) -> Tensor:
        """Return the loss of the current parameters. Call this before any other method."""
        loss = self.runner.run_first_call(self._call_instrumented_closure)
        self.cache.needs_autograd = self.runner.needs_autograd
        self.replicas = find_replicas(self.runner.modules, self.parameters)
        return loss

    def trace_closure(self) -> Tensor:
        """Return the loss of the current parameters, and set `calls`."""
        return self.runner.compute_eager_loss(self._call_traced_closure)

    def compute_losses(self, stacks: Sequence[Stack]) -> Tensor:
        """Return the losses, (particles,). Any particle may be left in the parameters."""
        particles = _write_particles(self.parameters, stacks)
        losses = [self.runner.compute_loss(self.closure) for _ in particles]
        if len({loss.device for loss in losses}) > 1:  # A closure may return a Python `inf`.
            losses = [loss.cpu().double() for loss in losses]
        return torch.stack(losses)

    def needs_verification(self, recorded_loss: float, closure_loss: float) -> bool:
        """Return whether to call `verify_losses`. Call this once per step.

        Args:
            recorded_loss: The best particle's loss according to `compute_losses`.
            closure_loss: Its loss according to the closure.
        """
        return False

    def verify_losses(self, stacks: Sequence[Stack]) -> bool:
        """Return whether earlier losses are valid, from a sample that includes particle 0.

        Any particle may be left in the parameters.
        """
        return True

    def _call_instrumented_closure(self) -> object:
        return call_with_tracking(self.closure, self.runner.generator_states)

    def _call_traced_closure(self) -> object:
        with Tracer(self.parameters, self.runner.generator_states) as tracer:
            self._traced_loss = self.closure()
        self.calls = tracer.calls
        return self._traced_loss


class VmapEvaluator(SequentialEvaluator):
    """Evaluates blocks of particles with `vmap`, unless that fails or gives different losses."""

    graph: Any = None

    def compute_losses(self, stacks: Sequence[Stack]) -> Tensor:
        is_vectorisable, key = self.cache.is_vectorisable, get_trace_key(self.calls)
        status, reason = FAILED, "vmap failed on another rank"
        if is_vectorisable.get(key, True):
            try:
                losses = self._prepare_graph(stacks).compute_losses(stacks)
                status = VERIFIED if key in is_vectorisable else UNVERIFIED
            except VmapError as error:
                reason = str(error)
        status = self._reduce_status(status)
        if status == UNVERIFIED:
            reason = "the vectorised losses differ from the closure's"
            is_match = self._matches_closure(stacks, losses)
            status = self._reduce_status(VERIFIED if is_match else FAILED)
        if status == FAILED:
            # This comes first: if the closure raises for a particle, vmap was not at fault.
            losses = super().compute_losses(stacks)
            if all(is_vectorisable.values()):
                message = f"PSO evaluates particles one by one despite vectorise=True: {reason}"
                warnings.warn(message, SwarmfitWarning, stacklevel=1)
        is_vectorisable[key] = status == VERIFIED
        return losses

    def needs_verification(self, recorded_loss: float, closure_loss: float) -> bool:
        """Return True if the two losses differ, and every `VERIFICATION_INTERVAL` steps.

        A term that the trace misses can become significant later, as when its weight grows from 0.
        """
        self.cache.step_count += 1
        tolerance = get_relative_tolerance(self.parameters)
        is_close = isclose(
            recorded_loss, closure_loss, rel_tol=tolerance, abs_tol=ABSOLUTE_TOLERANCE
        )
        is_due = not is_close or self.cache.step_count % VERIFICATION_INTERVAL == 0
        return is_due and self.cache.is_vectorisable.get(get_trace_key(self.calls), False)

    def verify_losses(self, stacks: Sequence[Stack]) -> bool:
        del self.cache.is_vectorisable[get_trace_key(self.calls)]
        sample = _select_sample(len(stacks[0]))
        self.compute_losses([stack[sample] for stack in stacks])
        return self.cache.is_vectorisable[get_trace_key(self.calls)]

    def _call_instrumented_closure(self) -> object:
        return self._call_traced_closure()

    def _prepare_graph(self, stacks: Sequence[Stack]) -> TracedGraph:
        """Set and return `graph`, for the latest trace and this kind of `stacks`."""
        if self.graph is None or self.graph.calls is not self.calls:
            graph_class = RankOneGraph if isinstance(stacks[0], RankOneStack) else TracedGraph
            self.graph = graph_class(self.parameters, self.calls, self._traced_loss)
        return self.graph

    def _reduce_status(self, status: int) -> int:
        """Return the worst status of any rank: a closure with collectives needs equal calls."""
        return self.replicas.reduce_minimum(status)[0] if self.replicas else status

    def _matches_closure(self, stacks: Sequence[Stack], losses: Tensor) -> bool:
        """Return False if the trace missed a computation, such as that of a TorchScript module."""
        sample = _select_sample(len(losses))
        stacks = [stack[sample] for stack in stacks]
        closure_losses = super().compute_losses(stacks)
        try:
            return is_equal_up_to_rounding(self.graph, stacks, losses[sample], closure_losses)
        except VmapError:  # The trace failed on perturbed weights.
            return False


class ProcessPoolEvaluator(SequentialEvaluator):
    """Splits the particles among `workers`, which get pickled copies of the closure."""

    def __init__(
        self, closure: Closure, parameters: list[Tensor], cache: ClosureCache, workers: Workers
    ) -> None:
        super().__init__(closure, parameters, cache)
        self.workers = workers

    def compute_initial_loss(self) -> Tensor:
        loss = super().compute_initial_loss()
        wrappers = self.replicas.wrappers if self.replicas else []
        if any(wrapper in self.runner.modules for wrapper in wrappers):
            raise InputError(
                "workers cannot copy a DistributedDataParallel module. Use workers=None"
            )
        return loss

    def compute_losses(self, stacks: Sequence[Stack]) -> Tensor:
        import cloudpickle

        if self.runner.generator_states and isinstance(self.workers, ThreadPoolExecutor):
            return super().compute_losses(stacks)  # Threads share torch's generators.
        self.runner.restore_state()
        states = [*self.runner.generator_states.values()]
        try:
            context = cloudpickle.dumps((self.closure, self.parameters, self.cache, states))
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise InputError(f"workers needs a closure that can be pickled: {error}") from error
        jobs = [
            (context, pickle.dumps([_compact_stack(stack[chunk]) for stack in stacks]))
            for chunk in split_range(len(stacks[0]), get_chunk_count(self.workers))
        ]
        losses = [
            pickle.loads(result) for result in map_with_workers(_evaluate_job, jobs, self.workers)
        ]
        return torch.cat(losses).to(self.parameters[0].device)


class _WorkerEvaluator(SequentialEvaluator):
    """Runs in a worker, and checks that the closure reads the worker's copy of the parameters."""

    def _call_instrumented_closure(self) -> object:
        loss = self._call_traced_closure()
        if not self.calls:
            raise InputError(
                "workers cannot copy a model that is a global of an imported module. Pass it to "
                "the closure, as in functools.partial(loss, model)"
            )
        return loss


def _write_particles(parameters: list[Tensor], stacks: Sequence[Any]) -> Iterator[None]:
    """Write each particle into `parameters` in turn, and yield."""
    if isinstance(stacks[0], RankOneStack):
        for index in range(len(stacks[0])):
            for parameter, stack in zip(parameters, stacks, strict=True):
                stack.write_particle(index, parameter)
            yield
    else:
        for values in zip(*(stack.unbind() for stack in stacks), strict=True):
            torch._foreach_copy_(parameters, values)
            yield


def _compact_stack(stack: Stack) -> Stack:
    """Copy a slice of a tensor, because pickling it would store the whole tensor."""
    return stack.clone() if isinstance(stack, Tensor) else stack


def _select_sample(particle_count: int) -> slice:
    """Return the evenly spaced particles to verify, starting with particle 0."""
    return slice(None, None, max(1, particle_count // VERIFICATION_PARTICLE_COUNT))


@torch.no_grad()
def _evaluate_job(job: tuple[bytes, bytes]) -> bytes:
    """Return the pickled losses of a job from `ProcessPoolEvaluator.compute_losses`."""
    (closure, parameters, cache, states), stacks = map(pickle.loads, job)
    evaluator = _WorkerEvaluator(closure, parameters, cache)
    next(_write_particles(parameters, stacks))
    losses = [evaluator.compute_initial_loss()[None]]
    if states:  # A generator that is a global of an imported module was not copied with its state.
        local_states = evaluator.runner.generator_states
        local_states.update(zip(list(local_states), states, strict=False))
        return pickle.dumps(evaluator.compute_losses(stacks).cpu())
    if len(stacks[0]) > 1:
        losses.append(evaluator.compute_losses([stack[1:] for stack in stacks]))
    return pickle.dumps(torch.cat([chunk.cpu().to(losses[0].dtype) for chunk in losses]))
