"""The swarm as a `torch.optim.Optimizer`."""

import secrets
from collections.abc import Sequence
from concurrent.futures import Executor
from inspect import signature
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from swarmfit.compute.process_pool import Workers, require_workers
from swarmfit.config.rule import ScalarOrRange
from swarmfit.errors import InputError, require_choice, require_count, require_flag
from swarmfit.optim.closure import Closure
from swarmfit.optim.dense_step import DenseStep
from swarmfit.optim.evaluators import ProcessPoolEvaluator, SequentialEvaluator, VmapEvaluator
from swarmfit.optim.group import (
    ParameterGroupSwarm,
    get_trainable_parameters,
    validate_settings,
)
from swarmfit.optim.loss_changes import LossChange
from swarmfit.optim.low_rank import step as low_rank
from swarmfit.optim.low_rank.swarm import LowRankSwarm
from swarmfit.optim.replicas import Replicas
from swarmfit.optim.scoring import ClosureCache
from swarmfit.optim.serialization import convert_to_builtin, decode_rule, encode_rule, rename_keys
from swarmfit.swarm.core import Swarm

# A particle spans all groups and has one loss, so the groups must agree on these.
SHARED_SETTINGS = ("particles", "memory", "maximize")
_FORMAT_2_ATTRIBUTES = {
    "_findings": "_closure_cache",
    "_held_loss": "_last_objective",
    "_changes": "_loss_change_count",
}


class PSO(Optimizer):
    """A gradient-free optimizer. After each step the parameters hold the best weights found.

    The swarm starts around the weights that the parameters hold at the first step. Any setting but
    `particles`, `memory`, `maximize`, `vectorise` and `workers` may differ between parameter
    groups. Under `DistributedDataParallel`, all ranks minimise the mean of their losses.

    Args:
        params: The parameters, or groups of them. Those with `requires_grad=False` are frozen.
        particles: The number of particles. `auto` is 50, or 128 for a vectorised `low_rank`.
        seed: The seed of all of the swarm's draws. Torch's global generator is not used. Under
            `DistributedDataParallel`, all ranks use the first rank's.
        rule: `auto`, `classic`, `elite`, `noisy`, `adaptive`, `low_rank`, or a user-defined class.
            `auto` is `classic` if a coefficient is set; else `adaptive` for few weights, `low_rank`
            for a large network, and otherwise `elite`, or `noisy` once the loss changes.
        maximize: Whether to maximise the closure's result.
        workers: A number of processes, or an executor, among which the particles are split.
        vectorise: Whether to evaluate blocks of particles at once, with `torch.vmap`.
        spread: The standard deviation of the largest initial offset from the weights; `auto` is
            their root mean square.
        bounds: `(lower, upper)`: numbers, `None`, or one number for each trainable weight.
        weight_decay: Half of this times the sum of squared weights is added to the loss.
        clamp: As in `Rule`, or `auto`, which depends on the magnitude and number of the weights.

    The other settings are those of `swarmfit.swarm.Rule`; `auto` leaves them to the rule.
    """

    _low_rank_swarm: LowRankSwarm | None = None  # If set, it replaces `_groups`.

    def __init__(
        self,
        params: ParamsT,
        particles: int | str = "auto",
        seed: int | None = 0,
        *,
        rule: Any = "auto",
        maximize: bool = False,
        workers: Workers = None,
        vectorise: bool = False,
        spread: float | str = "auto",
        bounds: Sequence[Any] | None = None,
        weight_decay: float = 0,
        inertia: ScalarOrRange | str = "auto",
        schedule: str = "auto",
        cognitive: float | str = "auto",
        social: float | str = "auto",
        topology: str = "auto",
        clamp: ScalarOrRange | str | None = "auto",
        boundary: str = "clip",
        memory: bool | str = "auto",
        iterations: int = 1000,
        **unknown_settings: Any,
    ) -> None:
        for name in unknown_settings:
            require_choice("a keyword argument of PSO", name, list(signature(PSO).parameters)[:-1])
        require_flag("vectorise", vectorise)
        require_workers(workers)
        if vectorise and workers is not None:
            raise InputError(
                f"vectorise=True requires workers=None; got workers={workers!r}. Use vectorise for "
                "a loss computed in torch, or workers for a slow one"
            )
        self.vectorise, self.workers = vectorise, workers
        self._groups: list[ParameterGroupSwarm] = []
        self._closure_cache = ClosureCache()
        self._last_objective: float | None = None  # At the weights that the last step wrote.
        self._loss_change_count = 0.0  # The decayed count of steps at which the loss had changed.
        defaults = {
            "particles": particles,
            "seed": secrets.randbits(63) if seed is None else seed,
            "rule": rule,
            "maximize": maximize,
            "spread": spread,
            "bounds": bounds,
            "weight_decay": weight_decay,
            "inertia": inertia,
            "schedule": schedule,
            "cognitive": cognitive,
            "social": social,
            "topology": topology,
            "clamp": clamp,
            "boundary": boundary,
            "memory": memory,
            "iterations": iterations,
        }
        super().__init__(params, defaults)

    @property
    def swarms(self) -> list[Swarm]:
        """The swarm of each group that has trainable parameters, after a step of a dense rule."""
        return [group.swarm for group in self._groups]

    @property
    def rules(self) -> list[Any]:
        """The rule by which each group that has trainable parameters last moved."""
        if self._low_rank_swarm:
            return ["low_rank"] * len(self._get_active_groups())
        return [group.rule for group in self._groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. The next step starts a new swarm around the current weights."""
        super().add_param_group(param_group)
        param_group |= self._convert_settings(param_group)
        try:
            validate_settings(self.param_groups[-1])
            self._validate_shared_settings()
        except InputError:
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        closure: Closure | None = None,
        *,
        iterations: int = 1,
        quiet: Closure | None = None,
    ) -> Tensor:
        """Move the swarm, write the best weights to the parameters, and return their loss.

        Under `DistributedDataParallel`, that is this rank's loss.

        Args:
            closure: Computes the loss from the parameters. Its last call is at the best weights.
            iterations: The number of times to move and evaluate the swarm.
            quiet: The same loss without side effects, such as logging. With it, `closure` is
                called only that last time.
        """
        require_count("iterations", iterations)
        if closure is None:
            raise InputError("closure must compute the loss; got None. Call step(closure)")

        if not self.rules and self._has_lazy_parameters():
            torch.enable_grad()(quiet or closure)()  # A forward pass materializes them.
        self._update_swarms()
        swarms = [self._low_rank_swarm] if self._low_rank_swarm else self._groups
        if any([swarm.sync_from_parameters() for swarm in swarms]):  # noqa: C419
            self._last_objective = None
        parameters = [parameter for swarm in swarms for parameter in swarm.parameters]
        evaluator = self._create_evaluator(quiet or closure, parameters)
        run_step = self._run_low_rank_step if self._low_rank_swarm else self._run_dense_step
        try:
            loss = run_step(evaluator, evaluator.compute_initial_loss(), int(iterations))
        except BaseException:
            evaluator.runner.restore_state()
            raise
        if quiet:
            loss = evaluator.runner.compute_loss(closure)
        if evaluator.replicas:
            evaluator.replicas.broadcast_buffers()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state as built-ins and tensors, for `torch.load(weights_only=True)`."""
        # As the first hook, this gives the user's hooks the complete state.
        with self.register_state_dict_post_hook(self._complete_state, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a saved state, on the current devices of the parameters.

        If the state is rejected, the optimizer is unchanged.
        """
        previous_attributes, previous_groups = dict(vars(self)), self.param_groups
        states: list[dict[str, Any]] = []

        def validate_state(_: Optimizer, state: dict[str, Any]) -> None:
            if "swarms" not in state:
                raise InputError(
                    "state_dict has no key 'swarms', so it was not saved by PSO. Load only the "
                    "model's weights"
                )
            states.append(state)

        def load_swarms(_: Optimizer) -> None:
            try:
                self._load_swarms(states[0], previous_groups)
            except InputError:
                vars(self).update(previous_attributes)
                raise

        # These run after the user's pre-hooks and before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(validate_state),
            self.register_load_state_dict_post_hook(load_swarms, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        names = ("vectorise", "_groups", "_closure_cache", "_last_objective", "_loss_change_count")
        workers = None if isinstance(self.workers, Executor) else self.workers
        return (
            super().__getstate__()
            | {name: getattr(self, name) for name in names}
            | {"workers": workers, "_low_rank_swarm": self._low_rank_swarm}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_keys(state, _FORMAT_2_ATTRIBUTES))
        if "_setbacks" in state:  # A format 2 pickle.
            self._set_failed_iteration_count(vars(self).pop("_setbacks"))
        if "maximize" not in self.defaults:  # Format 2 pickles store it as an attribute.
            maximize = vars(self).pop("maximize", False)
            for settings in (self.defaults, *self.param_groups):
                settings.setdefault("maximize", maximize)

    def _convert_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the values of a parameter group that `PSO` reads, as built-ins or tensors."""
        names = (self.defaults.keys() & settings.keys()) - {"rule"}
        return {name: convert_to_builtin(settings[name]) for name in names}

    def _complete_state(self, _: Optimizer, state: dict[str, Any]) -> None:
        for settings in state["param_groups"]:
            settings |= self._convert_settings(settings)
            settings["rule"] = encode_rule(settings.get("rule", "auto"))
        state["swarms"] = [group.state_dict() for group in self._groups]
        state |= {
            "low_rank": self._low_rank_swarm and self._low_rank_swarm.state_dict(),
            "held_loss": self._last_objective,
            "changes": self._loss_change_count,
            "setbacks": self._get_failed_iteration_count(),
        }

    def _load_swarms(self, state: dict[str, Any], previous_groups: list[dict[str, Any]]) -> None:
        for settings, previous in zip(self.param_groups, previous_groups, strict=True):
            settings.setdefault("maximize", previous["maximize"])  # Format 2 states lack it.
            settings["rule"] = decode_rule(settings.get("rule", "auto"), previous.get("rule"))
        self._groups, self._low_rank_swarm, group_states = [], None, state["swarms"]
        if group_states:
            self._validate_shared_settings()
            self._rebuild_groups(self._get_active_groups())
        elif state.get("low_rank"):
            self._low_rank_swarm = low_rank.create_swarm(self._get_active_groups())
            self._low_rank_swarm.load_state_dict(state["low_rank"])
        expected_shapes = [tuple(swarm.position.shape[1:]) for swarm in self.swarms]
        saved_shapes = [tuple(group_state["position"].shape[1:]) for group_state in group_states]
        if saved_shapes != expected_shapes:
            raise InputError(
                f"state_dict has swarms of (particles, dims) = {saved_shapes}; expected "
                f"{expected_shapes}. Use the same model, with the same parameters frozen"
            )
        for group, group_state in zip(self._groups, group_states, strict=True):
            group.load_state_dict(group_state)
        self._last_objective = state.get("held_loss")
        self._loss_change_count = state.get("changes", 0.0)
        self._set_failed_iteration_count(state.get("setbacks", 0))

    def _synchronize_swarms(self, replicas: Replicas) -> None:
        """Give every rank the first rank's seeds, and raise if their swarms differ otherwise."""
        seeds = [group.settings["seed"] for group in self._groups]
        descriptions = [group.describe_swarm() for group in self._groups]
        if (first_seeds := replicas.synchronize_seeds(seeds, descriptions)) != seeds:
            for group, seed in zip(self._groups, first_seeds, strict=True):
                group.settings["seed"] = seed
            self._rebuild_groups([group.settings for group in self._groups])
            for group in self._groups:
                group.sync_from_parameters()

    def _create_evaluator(self, closure: Closure, parameters: list[Tensor]) -> SequentialEvaluator:
        if self.workers is not None:
            return ProcessPoolEvaluator(closure, parameters, self._closure_cache, self.workers)
        evaluator_class = VmapEvaluator if self.vectorise else SequentialEvaluator
        return evaluator_class(closure, parameters, self._closure_cache)

    def _run_dense_step(
        self, evaluator: SequentialEvaluator, initial_loss: Tensor, iteration_count: int
    ) -> Tensor:
        if evaluator.replicas:
            self._synchronize_swarms(evaluator.replicas)
        step = DenseStep(self._groups, evaluator, initial_loss)
        change = self._detect_loss_change(step.objective, iteration_count)
        dim_count = sum(len(group.weights) for group in self._groups)
        for group in self._groups:
            group.apply_settings(dim_count, change)
        step.run(iteration_count, change)
        self._last_objective = step.objective
        return step.loss

    def _run_low_rank_step(
        self, evaluator: SequentialEvaluator, initial_loss: Tensor, iteration_count: int
    ) -> Tensor:
        swarm = self._low_rank_swarm
        assert swarm is not None
        search = low_rank.create_search(swarm, self._get_active_groups(), evaluator, initial_loss)
        change = self._detect_loss_change(search.objective, iteration_count)
        if change.is_new_stage:
            swarm.averaging = swarm.averaging.restart()
        search.run(iteration_count, change.is_mini_batch)
        if evaluator.replicas:
            low_rank.remove_rounding_differences(swarm, evaluator.replicas)
        self._last_objective = search.objective
        if search.is_last_call_at_average:
            return search.loss
        return evaluator.runner.compute_eager_loss(evaluator.closure)

    def _detect_loss_change(self, objective: float, iteration_count: int) -> LossChange:
        change = LossChange.detect(
            objective, self._last_objective, self._loss_change_count, iteration_count
        )
        self._last_objective, self._loss_change_count = None, change.count
        return change

    def _has_lazy_parameters(self) -> bool:
        return any(any(map(is_lazy, settings["params"])) for settings in self.param_groups)

    def _update_swarms(self) -> None:
        """Start new swarms if parameters were added, frozen, unfrozen, cast or moved."""
        self._validate_shared_settings()
        active_settings, swarm = self._get_active_groups(), self._low_rank_swarm
        is_dense_current = len(active_settings) == len(self._groups) and all(
            group.matches_settings(settings)
            for group, settings in zip(self._groups, active_settings, strict=True)
        )
        # With `auto`, a swarm that is under way keeps its kind, as in a state of format 2.
        if is_dense_current and all(
            settings.get("rule") != "low_rank" for settings in active_settings
        ):
            return
        if not low_rank.is_selected(active_settings):
            self._rebuild_groups(active_settings)
        elif not (swarm and low_rank.matches_groups(swarm, active_settings)):
            self._groups, self._low_rank_swarm = [], low_rank.create_swarm(active_settings)
            self._last_objective = None

    def _get_active_groups(self) -> list[dict[str, Any]]:
        if not (active_settings := [*filter(get_trainable_parameters, self.param_groups)]):
            raise InputError("PSO has nothing to train: no parameter has requires_grad=True")
        return active_settings

    def _rebuild_groups(self, active_settings: list[dict[str, Any]]) -> None:
        failed_iteration_count = self._get_failed_iteration_count()
        self._low_rank_swarm = None
        self._groups = [
            ParameterGroupSwarm(settings, index) for index, settings in enumerate(active_settings)
        ]
        self._set_failed_iteration_count(failed_iteration_count)
        self._last_objective = None

    def _get_failed_iteration_count(self) -> int:
        """Return the count that all groups share, since a step fails for all or for none."""
        return self._groups[0].step_size.failed_iteration_count if self._groups else 0

    def _set_failed_iteration_count(self, count: int) -> None:
        for group in self._groups:
            group.step_size.failed_iteration_count = count

    def _validate_shared_settings(self) -> None:
        first_settings, *other_settings = self.param_groups
        for settings, name in product(other_settings, SHARED_SETTINGS):
            if settings[name] != first_settings[name]:
                raise InputError(
                    f"{name} must be the same in every parameter group; got "
                    f"{first_settings[name]!r} and {settings[name]!r}. Use a separate PSO for "
                    "each value"
                )
