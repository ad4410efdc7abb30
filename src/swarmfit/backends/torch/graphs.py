"""Replaying a function's kernel launches from a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

# A call that allocates more is not bound by launches, and its graph would retain that memory.
MAX_ALLOCATED_BYTES = 2**29
MAX_EAGER_CALLS = 3  # Early calls may synchronize only to compile kernels or to fill caches.

_SYNC_DEBUG_LOCK = threading.RLock()


class _CaptureResources(threading.local):
    """Each device's capture stream and latest graph, whose memory pool the next graph shares."""

    def __init__(self) -> None:
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


_RESOURCES = _CaptureResources()


def capture_graph(function: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """Return a `GraphedFunction` on CUDA, and `function` itself on any other device."""
    return GraphedFunction(function, device) if device.type == "cuda" else function


class GraphedFunction:
    """Calls `function` eagerly until one call has not synchronized, and then replays a graph.

    The arguments are CPU tensors, and `function` receives copies of them on `device`. Each set of
    argument shapes has its own graph. Graphs share one memory pool, so `function` must write its
    results into tensors that were allocated before the call. If it cannot be captured, it keeps
    running eagerly.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self.function, self.device = function, device
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._is_capturable, self._eager_call_count = False, 0

    def __call__(self, *arguments: Tensor) -> None:
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self.graphs:
            inputs = [argument.to(self.device, non_blocking=True) for argument in arguments]
            if not self._is_capturable or (graph := self._capture_call(inputs)) is None:
                self._run_eagerly(inputs)
                return
            self.graphs[shapes] = graph, inputs
        graph, inputs = self.graphs[shapes]
        for buffer, argument in zip(inputs, arguments, strict=True):
            buffer.copy_(argument, non_blocking=True)
        graph.replay()

    def _run_eagerly(self, inputs: list[Tensor]) -> None:
        self._eager_call_count += 1
        if self._eager_call_count > MAX_EAGER_CALLS:
            self.function(*inputs)
            return
        allocated_before = self._count_allocated_bytes()
        with _SYNC_DEBUG_LOCK, warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing")
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        is_small = self._count_allocated_bytes() - allocated_before <= MAX_ALLOCATED_BYTES
        self._is_capturable = is_small and not caught
        for warning in caught:
            if not str(warning.message).startswith("called a synchronizing"):
                warnings.warn(warning.message, stacklevel=1)

    def _capture_call(self, inputs: list[Tensor]) -> torch.cuda.CUDAGraph | None:
        """Capture without `torch.cuda.graph`, which synchronizes and empties the memory cache."""
        if self.device not in _RESOURCES.streams:
            _RESOURCES.streams[self.device] = torch.cuda.Stream(self.device)
        graph, previous = torch.cuda.CUDAGraph(), _RESOURCES.graphs.pop(self.device, None)
        was_collecting = gc.isenabled()
        gc.disable()  # Destroying an unreachable graph would invalidate this capture.
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(_RESOURCES.streams[self.device]):
                pool = None if previous is None else previous.pool()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.function(*inputs)
                finally:
                    graph.capture_end()
        except RuntimeError:  # An error that is not caused by the capture recurs in the eager call.
            self._is_capturable, self._eager_call_count = False, MAX_EAGER_CALLS
            return None
        finally:
            if was_collecting:
                gc.enable()
        _RESOURCES.graphs[self.device] = graph
        return graph

    def _count_allocated_bytes(self) -> int:
        """Return the total size of all allocations so far, including those that were freed."""
        statistics = torch.cuda.memory.memory_stats_as_nested_dict(self.device)
        return statistics["allocated_bytes"]["all"]["allocated"]
