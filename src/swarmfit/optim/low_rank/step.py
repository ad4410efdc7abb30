"""What `PSO.step` needs for `rule="low_rank"`, whose single swarm spans all parameter groups."""

from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from swarmfit.compute.devices import get_widest_dtype
from swarmfit.errors import InputError
from swarmfit.optim.evaluators import SequentialEvaluator, VmapEvaluator
from swarmfit.optim.group import compute_checksum, get_trainable_parameters, require_finite_weights
from swarmfit.optim.low_rank.search import LowRankSearch
from swarmfit.optim.low_rank.swarm import VECTORISED_PARTICLE_COUNT, LowRankSwarm
from swarmfit.optim.replicas import Replicas
from swarmfit.optim.step_size import get_particle_count
from swarmfit.swarm.presets import count_matrix_weights, resolve_rule

type Settings = dict[str, Any]


def list_parameters(groups: list[Settings]) -> list[Tensor]:
    """Return the trainable parameters of all `groups`."""
    return [parameter for group in groups for parameter in get_trainable_parameters(group)]


def is_selected(groups: list[Settings]) -> bool:
    """Return whether the settings of `groups` resolve to `low_rank`."""
    parameters = list_parameters(groups)
    counts = {
        "dim_count": sum(parameter.numel() for parameter in parameters),
        "matrix_weight_count": count_matrix_weights(parameters),
    }
    rules = [group.get("rule", "auto") for group in groups]
    resolved_rules = [
        resolve_rule(rule, group, "optimizer", is_noisy=False, **counts)
        for rule, group in zip(rules, groups, strict=True)
    ]
    if "low_rank" not in rules:
        return all(rule == "low_rank" for rule in resolved_rules)
    if not all(rule in ("low_rank", "auto") for rule in rules):
        raise InputError(f"rule='low_rank' must apply to every parameter group; got {rules}")
    return True


def create_swarm(groups: list[Settings]) -> LowRankSwarm:
    """Return a swarm around the parameters of `groups`."""
    parameters = list_parameters(groups)
    if any(parameter.is_complex() for parameter in parameters):
        raise InputError("rule='low_rank' requires real parameters; got complex ones")
    return LowRankSwarm([*map(require_finite_weights, parameters)], groups[0]["seed"])


def matches_groups(swarm: LowRankSwarm, groups: list[Settings]) -> bool:
    """Return whether `swarm` has the parameters of `groups`, and none was cast or moved."""
    parameters = list_parameters(groups)
    return [*map(id, parameters)] == [*map(id, swarm.parameters)] and all(
        (parameter.shape, parameter.device) == (center.shape, center.device)
        and torch.promote_types(parameter.dtype, torch.float32) == center.dtype
        for parameter, center in zip(parameters, swarm.center, strict=True)
    )


def create_search(
    swarm: LowRankSwarm, groups: list[Settings], evaluator: SequentialEvaluator, loss: Tensor
) -> LowRankSearch:
    """Return one step's search. `loss` is the result of `evaluator.compute_initial_loss`."""
    if any(group["bounds"] is not None for group in groups):
        raise InputError("rule='low_rank' requires bounds=None. With bounds, use rule='auto'")
    replicas, particle_count = evaluator.replicas, get_particle_count(groups[0])
    if isinstance(evaluator, VmapEvaluator):
        particle_count = get_particle_count(groups[0], VECTORISED_PARTICLE_COUNT)
    decays = [group["weight_decay"] for group in groups for _ in get_trainable_parameters(group)]
    is_maximizing = groups[0]["maximize"]
    if replicas:
        settings = particle_count, decays, is_maximizing, swarm.iteration, _get_checksums(swarm)
        groups[0]["seed"] = swarm.seed = replicas.synchronize_seeds([swarm.seed], settings)[0]

    def compute_objective(loss: Tensor) -> Tensor:
        loss = loss.to(get_widest_dtype(loss.device))
        objective = -loss if is_maximizing else loss
        return replicas.reduce_mean(objective) if replicas else objective

    return LowRankSearch(
        swarm, evaluator, loss, particle_count, decays, compute_objective, is_guided=not replicas
    )


def _get_checksums(swarm: LowRankSwarm) -> list[int]:
    return [*map(compute_checksum, swarm.center + swarm.average)]


def remove_rounding_differences(swarm: LowRankSwarm, replicas: Replicas) -> None:
    """Copy the first rank's weights if they differ, as on other hardware or thread counts."""
    if not replicas.compare_values(crc32(repr(_get_checksums(swarm)).encode()))[0]:
        for tensor in swarm.center + swarm.average:
            tensor.copy_(replicas.broadcast_tensor(tensor))
        swarm.write_parameters(0)
