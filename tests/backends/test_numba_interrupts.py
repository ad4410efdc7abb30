"""Long work is split into short kernel calls, between which Python handles Ctrl-C."""

import pytest
import torch
from torch.testing import assert_close

from swarmfit import FuzzyCMeans, KMeans
from swarmfit.backends.numba import fuzzy, seeding

X = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeding_in_several_calls_selects_the_same_rows(init, monkeypatch):
    expected, kernel, calls = (
        KMeans(9, 3, init, max_iter=1).fit(X),
        seeding._seed_centers_kernel,
        [],
    )
    monkeypatch.setattr(seeding, "MAX_CALL_CYCLES", 1)
    monkeypatch.setattr(
        seeding, "_seed_centers_kernel", lambda *arguments: calls.append(kernel(*arguments))
    )
    assert_close(KMeans(9, 3, init, max_iter=1).fit(X).centers, expected.centers, rtol=0, atol=0)
    assert len(calls) == 9 * 3


def test_a_fuzzy_fit_returns_to_python_after_max_fused_steps(monkeypatch):
    kernel, iteration_counts = fuzzy._run_to_convergence_kernel, []

    def run_without_stopping_rule(points, tiles, state, *arguments):
        kernel(points, tiles, state._replace(min_shift=-1.0), *arguments)
        iteration_counts.append(state.iterations.item())
        raise KeyboardInterrupt

    monkeypatch.setattr(fuzzy, "_run_to_convergence_kernel", run_without_stopping_rule)
    with pytest.raises(KeyboardInterrupt):
        FuzzyCMeans(3, max_iter=10**5, m=2).fit(X)
    assert iteration_counts == [301]
