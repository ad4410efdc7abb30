"""Evaluating traced calls for blocks of particles with `torch.vmap`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swarmfit.compute import thread_pool
from swarmfit.optim.vmap.batching_rules import BATCHING_RULES, EXACT_TANH_RULES, BatchingRules
from swarmfit.optim.vmap.mlp_fusion import FusedMLP
from swarmfit.optim.vmap.tracer import TensorsById, TracedCall, iterate_tensors


class VmapError(Exception):
    """The traced calls cannot be replayed under `torch.vmap`."""


class TracedGraph:
    """The `calls` that computed `loss` from `parameters`."""

    def __init__(self, parameters: list[Tensor], calls: list[TracedCall], loss: object) -> None:
        self.parameters, self.calls, self._loss = parameters, calls, loss
        replayed_calls, materialized_values = self._plan_calls()
        self._replayed_calls = [*_make_relus_inplace(replayed_calls, calls, loss)]
        self._last_consumers = {
            tensor_id: call for call in self._replayed_calls for tensor_id in call.input_ids
        }
        self._last_consumers.pop(id(loss), None)
        byte_counts = [value.nbytes for value in iterate_tensors(materialized_values)]
        self._bytes_per_particle = sum(byte_counts)
        if parameters[0].is_cpu:  # A `vmap` call costs more than exceeding the smaller caches.
            self._bytes_per_particle = max([sum(byte_counts) // 8, *byte_counts]) // 4

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the narrowest dtype in the trace, which autocast may have set."""
        tensors = iterate_tensors([self.parameters, [call.result for call in self.calls]])
        dtypes = {tensor.dtype.to_real() for tensor in tensors}
        return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)

    def compute_losses(self, stacks: Sequence[Any], use_exact_tanh: bool = False) -> Tensor:
        """Return the losses, (particles,), given each parameter's values, (particles, ...).

        Each call draws the same random numbers as when it was traced. `use_exact_tanh` selects
        torch's tanh for the calls that are not fused.

        Raises:
            VmapError: If a call fails under `vmap`, or the trace does not lead to the loss.
        """
        get_values = self._prepare_stacks(stacks)
        rules = EXACT_TANH_RULES if use_exact_tanh else BATCHING_RULES
        losses = []
        for block in thread_pool.split_into_blocks(
            len(stacks[0]), self._bytes_per_particle, self.parameters[0].device
        ):
            values = get_values(block)
            if self._replayed_calls or id(self._loss) not in values:
                losses.append(self._replay_block(values, rules))
            else:
                losses.append(values[id(self._loss)])
        return torch.cat(losses).view(-1)

    def _plan_calls(self) -> tuple[list[TracedCall], list[Any]]:
        """Return the calls to replay, and one particle's values that are held in memory."""
        self._mlp = FusedMLP.from_leading_calls(self.calls)
        fused_call_count = len(self._mlp.calls) if self._mlp else 0
        results = [call.result for call in self.calls[max(0, fused_call_count - 1) :]]
        return self.calls[fused_call_count:], results

    def _prepare_stacks(self, stacks: Sequence[Any]) -> Callable[[slice], dict[int, Any]]:
        """Return a function that gives the replay's inputs for a block of particles."""
        pairs = zip(self.parameters, stacks, strict=True)
        stacks_by_id = {id(parameter): stack.to(parameter) for parameter, stack in pairs}

        def get_values(block: slice) -> TensorsById:
            values = {tensor_id: stack[block] for tensor_id, stack in stacks_by_id.items()}
            if self._mlp:
                result = self._mlp.compute_results(values, block.stop - block.start)
                values[id(self._mlp.calls[-1].result)] = result
            return values

        return get_values

    def _replay_block(self, values: TensorsById, rules: BatchingRules) -> Tensor:
        try:
            return torch.vmap(self._replay_calls, randomness="same")(values, rules=rules)
        except torch.OutOfMemoryError, torch.AcceleratorError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            # vmap has no exception class, and raises the same ones as torch's operators.
            raise VmapError(str(error).partition("\n")[0]) from error

    def _replay_calls(self, values: TensorsById, rules: BatchingRules) -> Tensor:
        """Return the loss of one particle."""
        for call in self._replayed_calls:
            for generator, state in call.generator_states:
                generator.set_state(state)
            function = rules.get(call.function, call.function)
            kwargs = {
                name: _substitute_tensors(argument, values)
                for name, argument in call.kwargs.items()
            }
            result = function(*_substitute_tensors(call.args, values), **kwargs)
            result_ids = map(id, iterate_tensors([call.result]))
            values.update(zip(result_ids, iterate_tensors([result]), strict=True))
            # Memory that is freed early is reused while it is still in the cache.
            for tensor_id in call.input_ids - {id(call.result)}:
                if self._last_consumers.get(tensor_id) is call:
                    del values[tensor_id]
        if id(self._loss) not in values:
            raise VmapError("the loss is not computed from the parameters by torch calls")
        return values[id(self._loss)]


def get_trace_key(calls: list[TracedCall]) -> int:
    """Return a hash that is equal for traces of the same functions in the same order."""
    return hash(tuple(call.function for call in calls))


def _make_relus_inplace(
    replayed_calls: list[TracedCall], calls: list[TracedCall], loss: object
) -> Iterator[TracedCall]:
    """Yield `replayed_calls`, with a ReLU in place if it alone consumes a layer's output."""
    consumer_counts = Counter(
        [id(loss), *(tensor_id for call in calls for tensor_id in call.input_ids)]
    )
    layer_functions = (functional.linear, functional.conv2d)
    layer_output_ids = {id(call.result) for call in calls if call.function in layer_functions}
    for call in replayed_calls:
        can_overwrite = (
            call.function is functional.relu
            and call.input_ids <= layer_output_ids
            and all(consumer_counts[tensor_id] == 1 for tensor_id in call.input_ids)
        )
        yield call._replace(kwargs={"inplace": True}) if can_overwrite else call


def _substitute_tensors(argument: Any, values: TensorsById) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(_substitute_tensors(item, values) for item in argument)
    return values.get(id(argument), argument)
