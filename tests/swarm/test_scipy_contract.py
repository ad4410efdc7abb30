"""`minimize` and `Search` read their arguments as SciPy does, or raise `InputError`."""

import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, linprog

from swarmfit import InputError, Search, minimize

BOUNDS, CENTER = (np.zeros(3), np.full(3, 5.0)), np.array([2.4, 1.6, 0.3])
STORED_STATES = Path(__file__).with_name("stored") / "search_states.pt"


def compute_distance(x, center=CENTER):
    return ((x - center) ** 2).sum(-1)


def find_position(function=compute_distance, bounds=BOUNDS, iterations=150, **options):
    return minimize(function, bounds, iterations=iterations, **options).position.tolist()


def expect_close(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("integer", "expected"),
    [
        ([0, 0, 1], [2.4, 1.6, 0]),
        (np.array([1.0, 1, 0]), [2, 2, 0.3]),
        (torch.tensor([0, 1, 0]), [2.4, 2, 0.3]),
        ([0, 0, 0], [2.4, 1.6, 0.3]),
        ([False, True, False], [2.4, 2, 0.3]),
        ([True], [2, 2, 0]),
        ([0, 1], [2, 2, 0.3]),
        ([-1], [2.4, 1.6, 0]),
        ([], [2.4, 1.6, 0.3]),
    ],
)
def test_integer_is_a_mask_or_indices(integer, expected):
    assert find_position(integer=integer) == expect_close(expected)


def test_log_accepts_a_mask():
    points = Search([(-1, 1), (-1, 1), (1e-6, 1e6)], log=[0, 0, 1], particles=400).ask()
    assert np.log10(points[:, 2]).mean() == pytest.approx(0, abs=0.6)


@pytest.mark.parametrize(("selection", "dims"), [([0, 1], 2), ([1, 0], 2), ([0], 1), (1, 3)])
@pytest.mark.parametrize("name", ["integer", "log"])
def test_ambiguous_selection_error_lists_both_interpretations(name, selection, dims):
    with pytest.raises(InputError, match=rf"mask, write {name}=\[.*indices, {name}=\["):
        Search((1, 5), dims=dims, **{name: selection})


@pytest.mark.parametrize(
    ("optimum", "options"),
    [
        (123456789, {"bounds": ([0], [10**9]), "integer": True}),
        (-123456789, {"bounds": (torch.tensor([-(10**9)]), 0), "integer": True}),
        (3456789, {"bounds": ([1], [4 * 10**6]), "integer": True, "log": True}),
        (123456789, {"x0": [1000], "integer": True}),
        (1_700_000_050.25, {"bounds": ([1.7e9], [1.7e9 + 100])}),
    ],
)
def test_variables_beyond_float32_precision_are_exact(optimum, options):
    result = minimize(lambda x: (x[:, 0].double() - optimum).abs(), iterations=300, **options)
    assert result.position.item() == expect_close(optimum)


def test_dtype_is_widened_only_where_float32_is_insufficient():
    assert Search((0, 1000), dims=2, integer=True).ask().dtype == torch.float32
    assert Search((1e-60, 1), dims=2, log=True).ask().dtype == torch.float64
    assert Search((-1e50, 1e50), dims=2).ask().isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integer": [0, 0, 1, 0]}, "mask of length 3, or distinct indices"),
        ({"integer": True, "bounds": (0.2, 0.8), "dims": 3}, "variable 0 has no integer"),
        ({"integer": True, "bounds": (0, torch.full((3,), 1e9))}, "pass float64 bounds"),
        ({"integer": True, "bounds": [(0, 1e17)] * 3}, "cannot represent every integer"),
        ({"x0": [1, 1, 1], "dims": 2}, "expected dims=2"),
        ({"constraints": lambda x: x[:, 1] >= x[:, 0]}, "satisfied or violated"),
        ({"constraints": lambda x: torch.tensor(x[:, 1] > 1)}, "satisfied or violated"),
        ({"constraints": lambda x: [x[0] - 1, x[1] > 1], "batched": False}, "satisfied or"),
        ({"constraints": lambda x: x[0] - x[1], "particles": 3}, "batched=False"),
        ({"constraints": "x > 0"}, r"constraints\[0\] must be a function"),
        ({"constraints": LinearConstraint([1, 1], 0, 1)}, "expected 3 columns"),
        ({"constraints": LinearConstraint([1, 1, 1], 99, 99)}, "No point satisfied"),
        ({"constraints": NonlinearConstraint(np.sin, [0, 0], 1)}, "3 values per point"),
        ({"constraints": lambda x: np.full(len(x), np.nan)}, "No point satisfied"),
        ({"args": [1, 2, 3]}, "one item per argument"),
        ({"function": lambda x, a, b=1, c=2: x[:, 0], "args": CENTER}, "one argument or 3"),
        ({"function": lambda x: np.emath.sqrt(x[:, 0] - 3)}, "complex"),
        ({"function": lambda x: x, "batched": False}, "one loss per point"),
        ({"function": lambda x: x[0] + x[1], "particles": 48, "workers": map}, "batched=False"),
        ({"inertia": [0.9, 0.4]}, "set schedule to linear"),
    ],
)
def test_ambiguous_or_invalid_input_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        find_position(iterations=2, **options)


@pytest.mark.parametrize("batched", [True, False])
def test_function_is_evaluated_at_feasible_points_only(batched):
    point_counts = []

    def compute_loss(x):
        point_counts.append(len(np.atleast_2d(x)))
        assert point_counts[-1] and ((x**2).sum(-1) <= 1).all()
        return -np.sqrt(1 - (x**2).sum(-1)) - x[..., 0]

    result = minimize(
        compute_loss,
        [(-30, 30)] * 2,
        constraints=lambda x: (x**2).sum(-1) - 1,
        batched=batched,
        iterations=150,
    )
    assert result.loss == expect_close(-math.sqrt(2))
    assert result.history[0, 0] == np.inf and result.evaluations == sum(point_counts)


def test_ask_returns_feasible_points_and_resumes_as_minimize_does():
    options = {"constraints": lambda x: x.sum(1) - 0.3, "trials": 2, "iterations": 30}
    search = Search(BOUNDS, **options)
    while not search.done:
        points, buffer = search.ask(), io.BytesIO()
        assert len(points) and (points.sum(1) <= 0.3).all()
        torch.save(search.state_dict(), buffer)
        search = Search(BOUNDS, **options)
        search.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
        search.tell(compute_distance(points))
    expected = minimize(compute_distance, BOUNDS, **options)
    assert np.array_equal(search.result.history, expected.history)
    assert search.evaluations == expected.evaluations


def test_ask_tell_loop_ends_without_a_feasible_point():
    search = Search(BOUNDS, constraints=lambda x: x.sum(1) + 1, iterations=40)
    while not search.done:
        search.tell([compute_distance(point) for point in search.ask()])
    assert (search.loss, search.evaluations) == (np.inf, 0)
    assert search.result.position.sum() < 0.01


@pytest.mark.parametrize(
    "constraints",
    [
        LinearConstraint(np.eye(3), 0, 1),
        LinearConstraint(sparse.eye_array(3), ub=1),
        Bounds(0, 1),
        NonlinearConstraint(lambda x: [x[0], x[1] ** 2], -np.inf, 1),
        [
            {"type": "ineq", "fun": lambda x, limit: limit - x[0], "args": (1,)},
            lambda x: x[:, 1] - 1,
        ],
        LinearConstraint(sparse.eye_array(3), [1, 0, 0], 1),
        ({"type": "eq", "fun": lambda x: x[0] ** 2 - 1}, Bounds([0, 1, 0], 1)),
    ],
)
@pytest.mark.parametrize("numpy", [True, False])
def test_scipy_constraints_are_satisfied(constraints, numpy):
    center = CENTER if numpy else torch.tensor(CENTER)
    position = find_position(args=(center,), constraints=constraints, numpy=numpy)
    assert position == pytest.approx([1, 1, 0.3], abs=2e-3)


@pytest.mark.parametrize("rule", ["adaptive", "classic"])
def test_nonlinear_equality_gives_the_nearest_point_of_a_sphere(rule):
    sphere = NonlinearConstraint(lambda x: x @ x, 1, 1)
    position = find_position(constraints=sphere, rule=rule, iterations=80)
    assert position == pytest.approx(CENTER / np.linalg.norm(CENTER), abs=1e-3)
    assert np.linalg.norm(position) == pytest.approx(1, abs=1e-10)


def test_linear_equalities_within_bounds_give_the_optimum_of_linprog():
    generator = np.random.default_rng(0)
    matrix, costs = generator.random((2, 6)) * [[1e-6], [1e6]], generator.normal(size=6)
    totals = matrix @ generator.random(6)
    constraints = LinearConstraint(matrix, totals, totals)
    result = minimize(lambda x: x @ costs, [(0, 1)] * 6, constraints=constraints, iterations=150)
    expected = linprog(costs, A_eq=matrix / totals[:, None], b_eq=[1, 1], bounds=(0, 1))
    assert result.position == expect_close(expected.x)


@pytest.mark.parametrize(("integer", "expected"), [([0], [3, 2.15, 0.85]), (True, [3, 2, 1])])
def test_equality_keeps_integer_variables_integral(integer, expected):
    constraints = LinearConstraint([1, 1, 1], 6, 6)
    assert find_position(constraints=constraints, integer=integer) == expect_close(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"constraints": None, "args": None}, CENTER),
        ({"args": CENTER + 1}, CENTER + 1),
        ({"args": CENTER + 1, "batched": False}, CENTER + 1),
        ({"args": 2.0}, [2, 2, 2]),
        (
            {"args": CENTER, "function": lambda x, a, b, c: compute_distance(x, [c, b, a])},
            CENTER[::-1],
        ),
        ({"args": (CENTER,), "constraints": lambda x, c: x[:, 0] - c[2]}, [0.3, 1.6, 0.3]),
        ({"bounds": (np.zeros(3)[::-1], np.array([5.0, 1, 2])[::-1])}, [2, 1, 0.3]),
        ({"bounds": np.array([[5.0, 0], [1, 0], [2, 0]])[::-1, ::-1]}, [2, 1, 0.3]),
        ({"bounds": [np.array([-5, 5])] * 2, "args": (CENTER[:2],)}, CENTER[:2]),
        (
            {"function": lambda x: np.ma.masked_where(x[:, 0] > 2, compute_distance(x))},
            [2, 1.6, 0.3],
        ),
    ],
)
def test_scipy_forms_of_args_and_bounds_work(options, expected):
    assert find_position(**options) == expect_close(expected)


@pytest.mark.parametrize("buffer", [np.zeros(1), torch.zeros(1, dtype=torch.float64)])
def test_function_may_reuse_its_output_and_a_constraint_may_modify_its_input(buffer):
    def compute_loss(x):
        buffer[0] = compute_distance(x)
        return np.inf if x[0] > 4 else buffer

    def compute_violation(x):
        x -= 2
        return x[0]

    position = find_position(compute_loss, batched=False, constraints=compute_violation)
    assert position == expect_close([2, 1.6, 0.3])


def test_callback_stops_the_search_with_stop_iteration():
    result = minimize(compute_distance, BOUNDS, callback=lambda _: next(iter(())))
    assert (result.stopped, result.history.shape) == ("callback", (1, 1))


@pytest.mark.parametrize("inertia", [[0.9, 0.4], (0.4, 0.9), np.array([0.9, 0.4])])
def test_linear_range_decays_in_either_order(inertia):
    search = Search(BOUNDS, inertia=inertia, clamp=[3, 1], schedule="linear", iterations=3)
    steps = np.array(
        [search.swarm.rule.compute_step_parameters(iteration) for iteration in range(3)]
    )
    assert steps == expect_close(np.array([[0.9, 0, 3], [0.65, 0, 2], [0.4, 0, 1]]))


def test_workers_in_a_joblib_job_do_not_share_a_large_writable_argument():
    def run_searches(workers):
        import os

        from swarmfit import minimize

        parent_id = os.getpid()

        def compute_loss(x, buffer):
            assert (os.getpid() == parent_id) == (workers is None)
            buffer[:] = x[0]
            return (buffer.mean() - 1) ** 2

        options = {"args": (np.ones(200_000),), "batched": False, "iterations": 2}
        return minimize(compute_loss, [(0, 5)] * 3, workers=workers, **options).history

    jobs = [joblib.delayed(run_searches)(2)]
    assert np.array_equal(joblib.Parallel(2)(jobs)[0], run_searches(None))


def test_process_pool_receives_a_private_copy_of_tensor_arguments():
    def map_copies(function, items):
        return [pickle.loads(ForkingPickler.dumps(function))(item) for item in items]

    def compute_loss(x, buffer):
        buffer += 1
        return compute_distance(x)

    buffer = torch.zeros(3)
    position = find_position(compute_loss, args=(buffer,), workers=map_copies, iterations=2)
    assert position == find_position(iterations=2) and not buffer.any()


def test_workers_evaluate_chunks_of_one_feasible_point():
    options = {"constraints": lambda x: x.sum(1) - 3, "iterations": 20}
    with ThreadPoolExecutor(2) as executor:
        position = find_position(
            lambda x: compute_distance(x).squeeze(), workers=executor, **options
        )
    assert position == find_position(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"maximize": True}, "maximize=False"), ({"bounds": [(0, 1)] * 3}, "outside bounds")],
)
def test_state_of_another_problem_raises_input_error(options, message):
    state = minimize(compute_distance, BOUNDS, iterations=2).state
    with pytest.raises(InputError, match=message):
        find_position(state=state, **options)


STORED_OPTIONS = {
    "classic": {"bounds": BOUNDS, "rule": "classic"},
    "elite": {"bounds": BOUNDS, "rule": "elite"},
    "constrained": {"bounds": BOUNDS, "constraints": lambda x: x.sum(1) - 4},
    "float32_integer": {"bounds": ([0, 0, 0], [10**9, 5, 5]), "integer": [0]},
}


@pytest.mark.parametrize("name", STORED_OPTIONS)
def test_stored_state_with_pending_points_resumes(name):
    stored = torch.load(STORED_STATES, weights_only=True)[name]
    search = Search(**STORED_OPTIONS[name], trials=2, particles=8, iterations=12)
    search.load_state_dict(stored["state"])
    assert np.array_equal(search.ask(), stored["points"])
    while not search.done:
        search.tell(compute_distance(np.asarray(search.ask())))
    tolerance = 1e-2 if name == "float32_integer" else 1e-6  # That search continues in float64.
    np.testing.assert_allclose(search.result.history, stored["history"], rtol=tolerance)
