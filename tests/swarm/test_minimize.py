import numpy as np
import pytest
import torch

from swarmfit import PSO, InputError, minimize
from swarmfit.config.rule import TOPOLOGIES

INERTIA_SETTINGS = {
    "constant": {},
    "random": {"inertia": (0.5, 0.9)},
    "linear": {"inertia": (0.4, 0.9), "schedule": "linear"},
}


def compute_sphere(x):
    return ((x - 1) ** 2).sum(-1)


def compute_rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


@pytest.mark.parametrize("inertia", INERTIA_SETTINGS)
@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize(("function", "dim_count"), [(compute_sphere, 8), (compute_rosenbrock, 2)])
def test_every_topology_and_inertia_schedule_converges(
    function, dim_count, topology, inertia, device
):
    settings = {"topology": topology, "iterations": 300, **INERTIA_SETTINGS[inertia]}
    if topology == "elite":  # Its attractor is a mean, so the swarm shrinks unless it overshoots.
        settings |= {"social": 3, "clamp": (0.01, 1)}
    bounds = torch.tensor([[-5.0] * dim_count, [5.0] * dim_count], device=device)
    result = minimize(function, bounds, trials=3, **settings)
    assert result.losses.max() < 1e-4
    assert (result.positions - 1).abs().max() < 0.03


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_optimizer_converges_with_every_topology(topology):
    x = torch.tensor([-1.2, 1], requires_grad=True)
    settings = {"social": 3, "clamp": (0.01, 1), "iterations": 200} if topology == "elite" else {}
    optimizer = PSO([x], vectorise=True, topology=topology, **settings)
    assert optimizer.step(lambda: compute_rosenbrock(x), iterations=200) < 1e-3


def test_result_fields_are_consistent():
    result = minimize(compute_sphere, (-2, 2), dims=3, trials=4, iterations=20)
    assert result.history.shape == (4, 21)
    assert (result.history.diff() <= 0).all()
    assert torch.equal(result.history[:, -1], result.losses)
    assert torch.equal(compute_sphere(result.positions).double(), result.losses)
    assert compute_sphere(result.position) == result.loss == result.losses.min()


def test_trial_result_is_independent_of_trial_count():
    two_trials, five_trials = (
        minimize(compute_sphere, (-2, 2), dims=3, trials=trial_count, iterations=10)
        for trial_count in (2, 5)
    )
    assert torch.equal(two_trials.positions, five_trials.positions[:2])
    assert len(five_trials.losses.unique()) == 5


def test_array_bounds_give_float64_arrays_that_function_may_modify():
    def compute_loss(x):
        x -= [3, 0.5]
        return np.sum(np.abs(x), axis=1)

    result = minimize(compute_loss, (np.zeros(2), np.array([2, 1])), iterations=200)
    assert result.position.dtype == np.float64
    assert result.position == pytest.approx([2, 0.5], abs=1e-6)


@pytest.mark.parametrize("boundary", ["clip", "reflect"])
def test_unstable_swarm_stays_finite_and_within_bounds(boundary):
    batches = []
    unstable_settings = {
        "inertia": 2,
        "cognitive": 2,
        "social": 2,
        "clamp": None,
        "boundary": boundary,
    }
    minimize(
        lambda x: batches.append(x) or x.sum(1),
        (0.01, 1),
        dims=2,
        iterations=2000,
        **unstable_settings,
    )
    points = torch.cat(batches).double()
    assert ((points >= 0.01) & (points <= 1)).all()


def test_nan_ranks_last():
    result = minimize(lambda x: x.log().square(), ([-5], [5]), iterations=60)
    assert result.position.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("function", "bounds", "settings", "message"),
    [
        (lambda x: x.sum(1) * torch.nan, ([0], [1]), {}, "NaN or infinite"),
        (lambda x: x.sum(), ([0], [1]), {}, "a loss per point"),
        (compute_sphere, (0, 1), {}, "dims="),
        (
            compute_sphere,
            [(0, 1), (2, 3)],
            {},
            "0 to 1 and 2 to 3, as in SciPy, or 0 to 2 and 1 to 3",
        ),
        (lambda x: (x**2).sum(0), (-1, 1), {"dims": 9, "particles": 9}, "batched=False"),
        (lambda x: x[0] + x[1], (-1, 1), {"dims": 2, "particles": 2}, "batched=False"),
        (lambda x: np.sum(x, axis=1), ([0], [1]), {}, "numpy=True"),
        (compute_sphere, ([0], [1]), {"clamp": (-1, 1)}, "one number for both directions: 1"),
        (compute_sphere, ([0], [1]), {"rule": "adaptiv"}, "Did you mean adaptive"),
        (compute_sphere, ([0], [1]), {"log": True}, "above 0"),
        (compute_sphere, ([0], [1]), {"integer": [3]}, "integer must be"),
        (compute_sphere, ([0], [1]), {"x0": [2]}, "within the bounds"),
        (
            compute_sphere,
            ([0], [1]),
            {"constraints": lambda x: x + 1},
            "No point satisfied the constraints",
        ),
        (compute_sphere, ([0], [np.inf]), {}, "finite"),
        (compute_sphere, ([2], [1]), {}, "lower <= upper"),
        (compute_sphere, ([0], [1]), {"trials": 0}, "trials"),
        (compute_sphere, ([0], [1]), {"trials": 10**12}, "GiB"),
        (compute_sphere, ([0], [1]), {"inertial": 0.5}, "Did you mean inertia"),
    ],
)
def test_invalid_input_raises_input_error(function, bounds, settings, message):
    with pytest.raises(InputError, match=message):
        minimize(function, bounds, iterations=2, **settings)
