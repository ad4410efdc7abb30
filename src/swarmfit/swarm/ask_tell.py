"""A search with an ask-and-tell interface."""

import secrets
from copy import deepcopy
from dataclasses import replace
from inspect import signature
from math import inf, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.compute.memory import require_memory
from swarmfit.config.rule import PRESETS, require_rule
from swarmfit.errors import InputError, require_choice, require_count, require_flag, require_number
from swarmfit.swarm.adaptive import get_particle_count
from swarmfit.swarm.constraints import resolve_constraints
from swarmfit.swarm.core import Swarm
from swarmfit.swarm.evaluation import Values, check_row_count, convert_to_array, copy_values
from swarmfit.swarm.feasibility import ConstraintHandler, PendingPoints
from swarmfit.swarm.presets import create_position_update, get_preset, resolve_rule
from swarmfit.swarm.result import OptimizeResult
from swarmfit.swarm.rule import Rule
from swarmfit.swarm.space import INITIAL_SPREAD, Space

# The default velocity limit is the bounds' width times this, divided by the dimension count.
VELOCITY_LIMIT_FACTOR = 20


class Search:
    """Ask-and-tell minimization. Until `done`, get points from `ask` and pass losses to `tell`.

    Args:
        bounds: `(lower, upper)`, as scalars or one number per dimension; or SciPy's list of
            pairs. Points get the dtype and device of bounds that are tensors. Otherwise they have
            torch's default dtype, or float64 if the default cannot resolve the variables.
        dims: The number of dimensions, if `bounds` are scalars.
        x0: The center of the initial swarm. With it, bounds may be infinite or `None`.
        rule: `auto`, `classic`, `elite`, `noisy`, `adaptive`, or a user-defined class.
        trials: The number of independent swarms.
        particles: The size of each swarm; by default 50, or fewer for `adaptive`.
        iterations: The maximum number of iterations; 1,000 unless `evaluations` is set.
        evaluations: The maximum number of points that a trial generates, feasible or not.
        target: A trial stops when its loss reaches this value.
        patience: A trial stops after this many iterations without improvement.
        integer, log: The variables that are integers, or are searched on a log scale: a boolean
            for all, a mask, or indices.
        constraints: Functions of points, (points, dims), that are at most 0 where they are
            satisfied, or SciPy's constraints. A feasible point ranks before an infeasible one,
            and a smaller violation before a larger one.
        maximize: Whether higher is better.
        seed: The random seed; `None` generates one.
        numpy: Whether points are float64 arrays. By default they are, if bounds or `x0` are.
        settings: Fields of `swarmfit.swarm.Rule`. If a coefficient is set, `auto` is `classic`.
    """

    # The first two are set only in a search with constraints.
    _pending: PendingPoints | None = None
    _evaluation_counts: np.ndarray | None = None  # (trials,)
    _stacked_history: Tensor | None = None  # A prefix of `_history`, (trials, steps).

    def __init__(
        self,
        bounds: Any = None,
        *,
        dims: int | None = None,
        x0: Any = None,
        rule: Any = "auto",
        trials: int = 1,
        particles: int | None = None,
        iterations: int | None = None,
        evaluations: int | None = None,
        target: float | None = None,
        patience: int | None = None,
        integer: Any = None,
        log: Any = None,
        constraints: Any = None,
        maximize: bool = False,
        seed: int | None = 0,
        numpy: bool | None = None,
        **settings: Any,
    ) -> None:
        seed = secrets.randbits(63) if seed is None else seed
        require_count("seed", seed, minimum=0)
        require_count("trials", trials)
        limits = {"iterations": iterations, "evaluations": evaluations, "patience": patience}
        for name, limit in limits.items():
            require_count(name, 1 if limit is None else limit)
        require_number("target", target or 0)
        require_flag("maximize", maximize)
        require_rule("rule", rule, PRESETS)  # `low_rank` requires the layers of a network.
        for name in sorted(settings.keys() - Rule.__dataclass_fields__.keys()):
            valid_names = [*Rule.__dataclass_fields__, *signature(Search).parameters]
            require_choice("keyword argument", name, valid_names)
        self.space = space = Space(bounds, dims, x0, integer, log, numpy)
        dim_count = len(space.spread)
        rule = resolve_rule(rule, settings, "minimize", dim_count=dim_count)
        if particles is None:
            default_count = get_particle_count(dim_count) if rule == "adaptive" else 50
            particles = max(2, min(default_count, evaluations or default_count))
        require_count("particles", particles, minimum=2)
        require_count("evaluations", evaluations or particles, minimum=particles)
        description = f"{trials} swarms of {particles} particles in {dim_count:,} dimensions"
        require_memory(
            5 * trials * particles * space.spread.nbytes,
            space.device,
            description,
            "Lower trials or particles.",
        )

        iteration_budgets = {
            "iterations": iterations or (inf if evaluations else Rule.iterations),
            "evaluations": evaluations // particles - 1 if evaluations else inf,
        }
        self._budget_name = min(iteration_budgets, key=iteration_budgets.__getitem__)
        self._max_iterations = iteration_budgets[self._budget_name]
        default_rule = _create_default_rule(rule, space, max(1, int(self._max_iterations)))
        swarm_rule = replace(default_rule, **settings)
        position = space.sample_positions(trials, particles, seed)
        self.swarm = Swarm(
            position,
            swarm_rule,
            seed=seed,
            bounds=space.bounds,
            update=create_position_update(rule),
        )
        self.swarm.spread = space.spread

        self._sign, self._patience = -1 if maximize else 1, patience
        self._target = None if target is None else self._sign * target
        constraints = resolve_constraints(constraints)
        self._is_constrained = bool(constraints)
        self._constraint_handler = ConstraintHandler(constraints, space, self.swarm.loss.dtype)
        self._best_positions = position[:, 0].clone()
        self._history = [self.swarm.loss[:, 0].clone()]
        self._trial_count, self._running_trials = trials, list(range(trials))
        self._stop_reason, self._awaits_losses = self._budget_name, True

    @property
    def batch_count(self) -> int:
        """The number of batches recorded: the initial positions, and one per iteration."""
        return len(self._history) - 1

    @property
    def done(self) -> bool:
        """Whether the budget is exhausted or all trials have stopped."""
        return len(self._history) - 1 > self._max_iterations or not self._running_trials

    @property
    def evaluations(self) -> int:
        """The maximum number of points at which a trial's loss was evaluated."""
        if self._evaluation_counts is None:
            return self.batch_count * self.swarm.position.shape[1]
        return int(self._evaluation_counts.max())

    @property
    def loss(self) -> float:
        """The best loss of all trials so far."""
        min_loss = float(self._history[-1].min())
        if self._is_constrained and min_loss >= self._constraint_handler.min_infeasible_rank:
            min_loss = inf
        return self._sign * min_loss

    def ask(self) -> Any:
        """Return the feasible particles of the running trials, (points, dims).

        It returns the same points until `tell`. Iterations without a feasible particle are
        skipped, so the result is empty only if the search ends in one of them.
        """
        points = self.propose_points()
        while not points.shape[0]:
            self.record_losses(points[:, 0])
            if self.done:
                break
            points = self.propose_points()
        return points

    def tell(self, losses: Any) -> None:
        """Record a loss for each point that `ask` returned. A non-finite loss ranks last."""
        values = copy_values(losses, "function")
        if self._awaits_losses:
            self.record_losses(values)
        elif values.shape[:1] != (0,) or not self.done:
            raise InputError("tell was called with no pending points; call ask first")

    def propose_points(self) -> Any:
        """Return the feasible points of exactly one iteration. There may be none."""
        if not self._awaits_losses:
            if self.swarm.update is None:
                self.swarm.move()
            else:
                with torch.no_grad():  # A user's rule may have parameters.
                    self.swarm.move()
            self._awaits_losses = True
        if self._is_constrained:
            points, _, indices = self._evaluate_constraints()
            return self.space.copy_points(points, indices)
        return self.space.copy_points(self.space.decode_points(self._get_running_positions()))

    def record_losses(self, values: Values) -> None:
        """Record losses as `tell` does, from an array or tensor that may be overwritten."""
        swarm, trial_indices = self.swarm, self._running_trials or range(self._trial_count)
        shape = len(trial_indices), swarm.position.shape[1]
        if self._is_constrained:
            _, ranks, indices = self._evaluate_constraints()
            losses = ranks.copy()
            losses[indices] = convert_to_array(self._check_losses(values, len(indices))).ravel()
            values = np.where(ranks == 0, losses, ranks)
            self._count_evaluations(np.array(trial_indices)[indices // shape[1]])
            self._pending = None
        else:
            values = self._check_losses(values, shape[0] * shape[1])
        loss = values.reshape(*shape)
        loss = loss if isinstance(loss, Tensor) else torch.from_numpy(loss)
        if not (loss.is_cpu and swarm.loss.is_cpu and loss.dtype == swarm.loss.dtype):
            loss = loss.to(swarm.loss)
        loss.nan_to_num_(inf, inf, inf)
        if shape[0] < self._trial_count:
            loss = torch.full_like(swarm.loss, inf).index_put((torch.tensor(trial_indices),), loss)
        swarm.tell(loss)
        if swarm.rule.memory:
            self._history.append(swarm.best_loss.amin(1))
        else:
            self._history.append(loss.amin(1).minimum(self._history[-1]))
            self._best_positions = self._get_best_positions()
        self._awaits_losses = False
        if self._patience or self._target is not None:
            self._stop_trials()

    @property
    def result(self) -> OptimizeResult:
        """The best points so far, with a copy of the state."""
        state = self.state_dict()
        ranks = state["history"]
        if self._is_constrained:
            is_infeasible = ranks >= self._constraint_handler.min_infeasible_rank
            history = self._sign * ranks.masked_fill(is_infeasible, inf)
        else:
            history = self._sign * ranks
        points, _ = self._constraint_handler.project_points(state["best"])
        positions = self.space.copy_points(points)
        stop_reason = self._budget_name if self._running_trials else self._stop_reason
        return OptimizeResult(
            positions[int(ranks[:, -1].argmin())],
            self.loss,
            positions,
            self.space.convert_output(history[:, -1]),
            self.space.convert_output(history[:, 1:]),
            self.evaluations,
            stop_reason if self.done else None,
            state,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all mutable state, as tensors and plain values."""
        counts = self._evaluation_counts
        state = {
            "swarm": self.swarm.state_dict(),
            "keys": self.swarm.keys,
            "best": self._get_best_positions(),
            "history": self._stack_history(),
            "asked": self._awaits_losses,
            "pending": self._pending and tuple(map(torch.as_tensor, self._pending)),
            "evaluation_counts": None if counts is None else counts.tolist(),
            "maximize": self._sign < 0,
        }
        return deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from the state of a search with the same bounds, rule, trials and particles."""
        swarm, position = self.swarm, state["swarm"]["position"]
        if position.shape != swarm.position.shape:
            raise InputError(
                f"state has positions of shape {tuple(position.shape)}; expected (trials, "
                f"particles, dims) = {tuple(swarm.position.shape)}"
            )
        if state.get("maximize", self._sign < 0) != (self._sign < 0):
            raise InputError(
                f"state was saved with maximize={state['maximize']}, but this search has "
                f"maximize={self._sign < 0}; pass the same value"
            )
        best_position = state["swarm"]["best_position"].to(swarm.position)
        if not best_position.clamp(*self.space.bounds).allclose(best_position, rtol=1e-6, atol=0):
            raise InputError(
                "state has positions outside bounds; pass the bounds it was saved with"
            )
        swarm.load_state_dict(state["swarm"])
        swarm.notes = {
            name: value.to(swarm.position.dtype) if value.dtype == position.dtype else value
            for name, value in swarm.notes.items()
        }
        swarm.keys.copy_(state["keys"])
        self._best_positions = state["best"].to(self._best_positions, copy=True)
        self._awaits_losses = state["asked"]
        self._stacked_history = state["history"].to(swarm.loss, copy=True)
        self._history = list(self._stacked_history.unbind(1))
        self._running_trials = list(range(self._trial_count))
        self._stop_trials()
        self._pending = self._evaluation_counts = None
        if not self._is_constrained:
            return
        if (counts := state.get("evaluation_counts")) is not None:
            self._evaluation_counts = np.array(counts)
        if pending := state.get("pending"):
            points, ranks, indices = (tensor.to("cpu", copy=True) for tensor in pending)
            self._pending = PendingPoints(points.to(swarm.position), ranks.numpy(), indices.numpy())
        elif self._awaits_losses and "pending" not in state:
            # A state without this key awaits the losses of the infeasible points too.
            points, ranks, _ = self._evaluate_constraints()
            self._pending = PendingPoints(points, ranks, np.arange(len(ranks)))

    def _get_running_positions(self) -> Tensor:
        position = self.swarm.position
        is_subset = 0 < len(self._running_trials) < self._trial_count
        return position[self._running_trials] if is_subset else position

    def _get_best_positions(self) -> Tensor:
        """Return each trial's best position, which a swarm without memory may have discarded."""
        position, loss = self.swarm.get_best()
        return position.where((loss <= self._history[-1]).unsqueeze(1), self._best_positions)

    def _stack_history(self) -> Tensor:
        """Return `_history` as (trials, steps), stacking only the steps since the last call."""
        prefix = [] if self._stacked_history is None else [self._stacked_history]
        new_steps = self._history[prefix[0].shape[1] if prefix else 0 :]
        self._stacked_history = torch.column_stack([*prefix, *new_steps])
        return self._stacked_history

    def _check_losses(self, values: Values, point_count: int) -> Values:
        """Check that there is one value per point, and return them such that lower is better."""
        if values.shape != (point_count,):
            values = check_row_count(values, point_count, "function")
            if prod(values.shape) != point_count:
                raise InputError(
                    f"function must return one loss per point, with shape ({point_count},); "
                    f"got {tuple(values.shape)}"
                )
        return values if self._sign > 0 else -values

    def _evaluate_constraints(self) -> PendingPoints:
        """Return `_pending`, computing it once per iteration."""
        if self._pending is None:
            position = self._get_running_positions().flatten(0, 1)
            self._pending = self._constraint_handler.rank_points(position)
        return self._pending

    def _count_evaluations(self, trial_indices: np.ndarray) -> None:
        counts = self.evaluations if self._evaluation_counts is None else self._evaluation_counts
        self._evaluation_counts = counts + np.bincount(trial_indices, minlength=self._trial_count)

    def _stop_trials(self) -> None:
        """Remove the trials that reached `patience` or `target` from `_running_trials`."""
        history, patience, stop_masks = self._history, self._patience, {}
        if patience and len(history) > patience + 1:
            stop_masks["patience"] = (history[-1] == history[-1 - patience]).tolist()
        if self._target is not None:
            stop_masks["target"] = [loss <= self._target for loss in history[-1].tolist()]
        for reason, mask in stop_masks.items():
            if any(mask):
                self._running_trials = [trial for trial in self._running_trials if not mask[trial]]
                self._stop_reason = reason


def _create_default_rule(rule: Any, space: Space, iteration_count: int) -> Rule:
    """Return the preset of `rule`, with a velocity limit scaled to the size of `space`."""
    max_width, dim_count = float(space.spread.max()) / INITIAL_SPREAD or 1, len(space.spread)
    clamp: Any = max_width * VELOCITY_LIMIT_FACTOR / dim_count
    if rule in ("elite", "noisy"):
        clamp = max_width * (1e-5 if rule == "elite" else 3e-3), max_width * 0.2 / dim_count**0.25
    # Clipped particles accumulate on a bound and can stay there, though the optimum is interior.
    return Rule(clamp=clamp, boundary="reflect", iterations=iteration_count, **get_preset(rule))
