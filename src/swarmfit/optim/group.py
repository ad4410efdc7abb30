"""The swarm of one parameter group, whose trainable weights are flattened into one vector."""

from dataclasses import fields
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from swarmfit.config.rule import require_rule
from swarmfit.errors import InputError, require_count, require_flag, require_number
from swarmfit.optim.loss_changes import LossChange
from swarmfit.optim.serialization import encode_rule, rename_keys
from swarmfit.optim.step_size import CENTERED_RULES, StepSizeController, get_particle_count
from swarmfit.swarm.bounds import parse_bounds
from swarmfit.swarm.core import Swarm
from swarmfit.swarm.presets import create_position_update, get_preset, resolve_rule
from swarmfit.swarm.rule import Rule

RULE_SETTINGS = tuple(field.name for field in fields(Rule))
MAX_DISCARDED_ITERATIONS = 50


def validate_settings(settings: dict[str, Any]) -> None:
    """Raise `InputError` for an invalid `param_group`, without waiting for its first step."""
    require_count("particles", settings["particles"], minimum=2, auto=True)
    require_count("seed", settings["seed"], minimum=0)
    require_flag("maximize", settings["maximize"])
    require_number("weight_decay", settings["weight_decay"], minimum=0)
    require_number("spread", settings["spread"], above=0, auto=True)
    require_rule("rule", settings["rule"])
    _build_velocity_rule(settings, "classic", is_loss_changing=False)


def get_trainable_parameters(settings: dict[str, Any]) -> list[Tensor]:
    """Return the non-empty parameters of a `param_group` that require grad, without duplicates."""
    return list(
        dict.fromkeys(
            parameter
            for parameter in settings["params"]
            if parameter.requires_grad and parameter.numel()
        )
    )


class ParameterGroupSwarm:
    """A single-trial swarm over a group's trainable parameters, initialized around their values.

    Args:
        settings: The optimizer's `param_group`. It is read at every step, so it may be changed.
        index: The index among the trainable groups, which selects the group's random streams.

    Attributes:
        weights: The last known values of the parameters, (dims,).
        rule: The `rule` setting, with `auto` resolved.
        initial_weights: The weights at the start of this stage, in case it turns out to be noise.
        step_size: The controller of the spread and the velocity limit.
    """

    _rule_inputs: list[Any] | None = None  # The values from which `swarm.rule` was built.
    initial_weights: Tensor | None = None

    def __init__(self, settings: dict[str, Any], index: int) -> None:
        self.settings, self.parameters = settings, get_trainable_parameters(settings)
        self._layout = _get_layout(self.parameters)
        self._shapes = [_view_as_real(parameter).shape for parameter in self.parameters]
        self._sizes = [shape.numel() for shape in self._shapes]
        # Half precision would round away steps that are small relative to a weight.
        dtypes = (_view_as_real(parameter).dtype for parameter in self.parameters)
        self._dtype = reduce(torch.promote_types, dtypes, torch.float32)
        self._bounds_setting: Any = None  # The value from which `swarm.bounds` was built.

        self.weights = require_finite_weights(self._read_parameters())
        self.step_size = StepSizeController.from_weights(
            settings, index, self.weights, self._build_bounds()
        )
        position = self.step_size.draw_initial_positions(self.weights)
        self.swarm = Swarm(position[None], Rule(), seed=settings["seed"], first_trial=index)
        self.rule: Any = None
        self.initial_weights = self.weights

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "step_size" not in state:  # A format 2 pickle.
            state = rename_keys(state, {"_given_bounds": "_bounds_setting"})
            values = (state.pop(name) for name in ("number", "scale", "stride"))
            state["step_size"] = StepSizeController(state["settings"], *values)
        vars(self).update(state)

    def matches_settings(self, settings: dict[str, Any]) -> bool:
        """Return whether `settings` is this group's, with the same parameters and swarm size.

        The shape, dtype and device of each parameter must also be unchanged.
        """
        parameters = get_trainable_parameters(settings)
        return (
            settings is self.settings
            and [*map(id, parameters)] == [*map(id, self.parameters)]
            and _get_layout(parameters) == self._layout
            and get_particle_count(settings) == self.swarm.position.shape[1]
        )

    def sync_from_parameters(self) -> bool:
        """Apply external changes to the weights or bounds, and return whether there were any."""
        swarm, weights = self.swarm, self._read_parameters()
        if torch.equal(weights, self.weights) and self.settings["bounds"] is self._bounds_setting:
            return False
        self._bounds_setting, swarm.bounds = self.settings["bounds"], self._build_bounds()
        shift = require_finite_weights(weights) - self.weights
        if "center" in swarm.notes:
            swarm.notes["center"] = swarm.notes["center"] + shift
        for positions in (swarm.position, swarm.best_position):
            positions += shift
            if swarm.bounds is not None:
                positions.clamp_(*swarm.bounds)
        self.write_parameters(weights if swarm.bounds is None else weights.clamp(*swarm.bounds))
        self.initial_weights = self.weights
        return True

    def apply_settings(self, dim_count: int, change: LossChange) -> None:
        """Configure the swarm for a step. `dim_count` is the number of weights in all groups."""
        rule = resolve_rule(
            self.settings.get("rule", "auto"),
            self.settings,
            "optimizer",
            dim_count=dim_count,
            is_noisy=change.is_noisy,
        )
        if rule != self.rule:
            self.swarm.update = create_position_update(rule)
            if self.rule is not None:
                self.swarm.notes = {}
        self.rule = rule
        rule_inputs = [rule, change.is_noisy, *(self.settings[name] for name in RULE_SETTINGS)]
        if rule_inputs != self._rule_inputs:
            self.swarm.rule = _build_velocity_rule(self.settings, rule, change.is_noisy)
            self._rule_inputs = rule_inputs
        if change.is_new_stage:
            self.step_size.start_stage()
            if self.initial_weights is None or self.swarm.iteration > MAX_DISCARDED_ITERATIONS:
                self.initial_weights = self.weights
        elif (
            averaging := self.step_size.averaging
        ) and averaging.iteration > MAX_DISCARDED_ITERATIONS:
            self.initial_weights = None
        is_averaging = rule == "noisy" or (rule == "adaptive" and change.is_mini_batch)
        self.step_size.set_averaging(is_averaging)
        if change.is_stale and rule != "noisy":
            self.step_size.reinitialize_velocity(self.swarm)
        if self.swarm.update is not None:
            self.swarm.spread.fill_(self.step_size.spread / 2)

    def move_particles(self) -> None:
        """Move the swarm once. A centered rule puts particle 0 at the mean of the elite."""
        swarm = self.swarm
        swarm.velocity_limit = self.step_size.compute_velocity_limit(swarm, self.rule)
        center = swarm.attractor()[:, 0] if self.rule in CENTERED_RULES else None
        swarm.move()
        if center is not None:
            swarm.position[:, 0] = center

    def record_losses(self, loss: Tensor) -> None:
        """Update the personal bests and the step scale from `loss`, (1, particles)."""
        loss = loss.to(self.swarm.best_loss)
        self.swarm.tell(loss)
        self.step_size.update_step_scale(self.rule, loss)

    def get_probes(self) -> Tensor:
        """Return the positions of `ProbeLosses`, (1, 3, dims). Call it after a move."""
        center = self._get_center() if self.rule == "adaptive" else self.swarm.position[0, 0]
        return torch.stack([self.weights, self.weights.lerp(center, 0.5), center])[None]

    def get_candidate(self, weights: Tensor, best_index: int) -> Tensor:
        """Return the replacement for `weights`, (dims,), given the index of the best particle."""
        if not (averaging := self.step_size.averaging):
            return self.swarm.best_position[0, best_index]
        # The minimum of a noisy loss is mostly selection bias.
        return weights.lerp(self._get_center(), averaging.averaging_rate)

    def write_parameters(self, weights: Tensor) -> None:
        """Copy `weights`, (dims,), into the parameters."""
        torch._foreach_copy_(self.parameters, self.unflatten_position(weights))
        is_exact = all(dtype == weights.dtype for _, dtype, _ in self._layout)
        # A narrower dtype rounds the weights.
        self.weights = weights.clone() if is_exact else self._read_parameters()

    def unflatten_position(self, position: Tensor) -> list[Tensor]:
        """Split `position`, (..., dims), into one tensor, (..., *shape), for each parameter."""
        chunks = zip(position.split_with_sizes(self._sizes, -1), self._shapes, strict=True)
        leading_shape = position.shape[:-1]
        values = [chunk.view((*leading_shape, *shape)) for chunk, shape in chunks]
        return [
            torch.complex(*value.unbind(-1)) if parameter.is_complex() else value
            for value, parameter in zip(values, self.parameters, strict=True)
        ]

    def add_weight_decay(self, loss: Tensor, position: Tensor) -> Tensor:
        """Return `loss`, (...), plus this group's L2 penalty on `position`, (..., dims)."""
        decay = self.settings["weight_decay"]
        return loss + decay / 2 * position.square().sum(-1).to(loss.device) if decay else loss

    def describe_swarm(self) -> list[Any]:
        """Return values whose `repr` is equal on ranks that would move this swarm identically."""
        names = (*RULE_SETTINGS, "particles", "maximize", "spread", "weight_decay")
        tensors = (self.weights, *(self.swarm.bounds or ()))
        checksums = map(compute_checksum, tensors)
        rule = encode_rule(self.settings.get("rule", "auto"))
        return [rule, *(self.settings[name] for name in names), self.swarm.iteration, *checksums]

    def state_dict(self) -> dict[str, Any]:
        """Return this group's item of `PSO.state_dict()["swarms"]`."""
        weights = {"weights": self.weights, "initial_weights": self.initial_weights}
        return {**weights, **self.step_size.state_dict(), **self.swarm.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, without writing to the parameters."""
        self.weights = state["weights"].to(self.weights, copy=True)
        initial_weights = state.get("initial_weights")
        self.initial_weights = None if initial_weights is None else initial_weights.to(self.weights)
        self.step_size.load_state_dict(state)
        self.swarm.load_state_dict(state)
        self._bounds_setting, self.swarm.bounds = self.settings["bounds"], self._build_bounds()

    def _get_center(self) -> Tensor:
        if self.rule == "noisy":
            return self.swarm.attractor()[0, 0]
        center = self.swarm.notes["center"].flatten().to(self.weights)
        return center if self.swarm.bounds is None else center.clamp(*self.swarm.bounds)

    def _read_parameters(self) -> Tensor:
        device = self.parameters[0].device
        chunks = [
            _view_as_real(parameter).flatten().to(device, self._dtype)
            for parameter in self.parameters
        ]
        return torch.cat(chunks).detach()

    def _build_bounds(self) -> tuple[Tensor, Tensor] | None:
        if self.settings["bounds"] is None:
            return None
        dtypes = (parameter.dtype.to_real() for parameter in self.parameters)
        narrowest_dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        lower, upper = parse_bounds(self.settings["bounds"], len(self.weights), narrowest_dtype)
        return lower.to(self.weights), upper.to(self.weights)


Group = ParameterGroupSwarm  # The name in format 2 pickles.


class MultiGroupSwarm:
    """The swarms of all groups as one `Particles`: a particle spans them and has a single loss."""

    def __init__(self, groups: list[ParameterGroupSwarm]) -> None:
        self.groups = groups
        self.position = [group.swarm.position for group in groups]
        self.best_position = [group.swarm.best_position for group in groups]

    def move(self) -> None:
        """Move the particles of every group."""
        for group in self.groups:
            group.move_particles()

    def tell(self, loss: Tensor) -> None:
        """Record the losses of `position`, (1, particles)."""
        for group in self.groups:
            group.record_losses(loss)
        if loss.is_cpu:  # The check would synchronize a device, so there it runs once per step.
            self.increase_spread_if_tied()

    def set_best_losses(self, loss: Tensor) -> None:
        """Replace the losses of `best_position` with `loss`, (1, particles)."""
        for group in self.groups:
            group.swarm.set_best_losses(loss.to(group.swarm.best_loss))

    def increase_spread_if_tied(self) -> None:
        """Increase the spread of every group if all particles have the same loss."""
        min_loss, max_loss = self.groups[0].swarm.loss.aminmax()
        if min_loss == max_loss:
            for group in self.groups:
                group.step_size.increase_spread(group.swarm, group.weights)


def _build_velocity_rule(settings: dict[str, Any], rule: Any, is_loss_changing: bool) -> Rule:
    """Return the coefficients of `rule`, overridden by those that `settings` specifies."""
    overrides = {name: settings[name] for name in RULE_SETTINGS if settings[name] != "auto"}
    if is_loss_changing and rule == "adaptive":
        overrides.setdefault("memory", False)
    return Rule(**get_preset(rule) | overrides)


def require_finite_weights(weights: Tensor) -> Tensor:
    """Return `weights`, or raise `InputError` if one is NaN or infinite."""
    if not all(limit.isfinite() for limit in weights.aminmax()):
        raise InputError(
            "The parameters contain NaN or infinity; PSO needs finite weights to initialize the "
            "swarm around"
        )
    return weights


def compute_checksum(tensor: Tensor) -> int:
    """Return an integer sum, which unlike a float one does not depend on the order of its terms."""
    return int(tensor.reshape(-1).contiguous().view(torch.int32).sum(dtype=torch.int32))


def _view_as_real(parameter: Tensor) -> Tensor:
    return torch.view_as_real(parameter) if parameter.is_complex() else parameter


def _get_layout(parameters: list[Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(parameter.shape, parameter.dtype, parameter.device) for parameter in parameters]
