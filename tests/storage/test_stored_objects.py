"""Estimators, modules and optimizers stored in format 2 reproduce their recorded results."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import swarmfit

STORED_DIRECTORY = Path(__file__).parents[1] / "runs" / "stored" / "format2" / "library"
EXPECTED = dict(np.load(STORED_DIRECTORY / "expected.npz"))


def load_pickle(name):
    return pickle.loads((STORED_DIRECTORY / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "name", ["kmeans", "fuzzy", "pso_kmeans", "classifier", "regressor", "log_regressor"]
)
def test_pickled_estimator_reproduces_predictions(name):
    estimator, rows = load_pickle(name), EXPECTED["new_rows"]
    np.testing.assert_allclose(estimator.predict(rows), EXPECTED[name], rtol=1e-9)
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(estimator.predict_proba(rows), EXPECTED[f"{name}_proba"], 1e-6)
    assert estimator.get_params()["device"] == "cpu"


@pytest.mark.parametrize("name", ["KMeans", "FuzzyCMeans", "PSOKMeans"])
def test_clustering_pickle_and_state_dict_reproduce_distances(name):
    restored = getattr(swarmfit, name)(3, 2)
    restored.load_state_dict(torch.load(STORED_DIRECTORY / "module_states.pt")[name])
    for module in restored, load_pickle("modules")[name]:
        np.testing.assert_allclose(module.distances(EXPECTED["new_rows"]), EXPECTED[name], 1e-6)
        assert module.fit(EXPECTED["x"]).objective.isfinite().all()


@pytest.mark.parametrize("rule", ["classic", "elite", "adaptive"])
def test_optimizer_pickle_and_state_dict_resume_to_recorded_loss(rule):
    state, model = torch.load(STORED_DIRECTORY / f"pso_{rule}.pt"), torch.nn.Linear(3, 1)
    optimizer = swarmfit.PSO(model.parameters(), 8, rule=rule)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    rows = EXPECTED["x"][5:]
    x, y = torch.tensor(rows).float(), torch.tensor(rows[:, 0] + rows[:, 2]).float()

    def compute_loss(module):
        return (module(x)[:, 0] - y).square().mean()

    for module, restored_optimizer in (model, optimizer), load_pickle(f"pso_{rule}"):
        loss = restored_optimizer.step(partial(compute_loss, module), iterations=3)
        assert loss.item() == pytest.approx(EXPECTED[f"pso_{rule}"], rel=1e-4)
