"""`pso.rule=low_rank` in runs and estimators."""

import pytest
from sklearn.datasets import load_iris

import swarmfit
from swarmfit.sklearn import PSOClassifier

LOW_RANK = ("pso.rule=low_rank", "pso.penalty=0.1", "pso.particles=32", "baselines=false")


@pytest.mark.parametrize(
    "overrides",
    [(), ("loss=f1_macro", "pso.batch_size=32"), ("model._target_=torch.nn.Linear",)],
)
def test_run_trains_and_its_model_loads(train, overrides):
    run = train(*LOW_RANK, "trials=2", "pso.iterations=80", "report=true", *overrides)
    assert run.get_mean("accuracy") > 0.8
    assert list(swarmfit.load(run.directory, trust_code=True).predict([[5.1, 3.5, 1.4, 0.2]])) == [
        "setosa"
    ]


def test_trial_is_independent_of_the_trial_count_and_resumes_exactly(train):
    expected = train(*LOW_RANK, "trials=2").scores["log_loss"]
    with pytest.raises(SystemExit):
        train(*LOW_RANK, "trials=1", "trainer.max_steps=12", "checkpoint_seconds=0")
    resumed = swarmfit.train(resume="run1", trainer={"max_steps": -1})
    assert resumed.metrics["log_loss"].tolist() == pytest.approx(expected[:1], rel=1e-12)


@pytest.mark.parametrize(("batch_size", "expected"), [(32, "low_rank"), ("null", "elite")])
def test_auto_selects_low_rank_for_a_large_network_on_mini_batches(train, batch_size, expected):
    overrides = "trials=1", "pso.iterations=2", "pso.penalty=0", f"pso.batch_size={batch_size}"
    assert train("model.hidden=[128,128]", *overrides).results["config"]["pso"]["rule"] == expected


def test_estimator_selects_its_penalty_and_fits():
    x, y = load_iris(return_X_y=True)
    model = PSOClassifier(rule="low_rank", particles=16, max_iter=100, random_state=0).fit(x, y)
    assert model.score(x, y) > 0.9


def test_minimize_rejects_low_rank():
    with pytest.raises(swarmfit.InputError, match="rule must be one of auto, classic"):
        swarmfit.minimize(lambda x: x.sum(1), (0, 1), dims=2, rule="low_rank")
