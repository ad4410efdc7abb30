"""scikit-learn estimators as methods."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import swarmfit
from swarmfit.cli.train import main


@pytest.mark.parametrize(
    ("class_name", "metric_name"),
    [
        ("LogisticRegression", "accuracy"),
        ("RidgeClassifier", "accuracy"),
        ("PoissonRegressor", "r2"),
    ],
)
def test_scores_equal_those_of_scikit_learn_on_the_stored_splits(train, class_name, metric_name):
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 3)).round(4)
    y = random.poisson(np.exp(1 + x[:, 0] / 2))
    y = y if metric_name == "r2" else np.array(list("abc"))[y.clip(1, 3) - 1]
    pd.DataFrame(x).add_prefix("f").assign(y=y).to_csv("table.csv", index=False)
    task = "task=regression" if metric_name == "r2" else "task=classification"
    estimator = f"estimator._target_=sklearn.linear_model.{class_name}"
    run = train(
        "dataset.path=table.csv", task, "method=sklearn", estimator, "scale=standard", "squash=null"
    )
    splits, score = (
        pd.read_csv(run.directory / "splits.csv"),
        getattr(metrics, f"{metric_name}_score"),
    )
    for trial, actual in enumerate(run.scores[metric_name]):
        is_train = splits[f"trial_{trial}"] == "train"
        model = make_pipeline(StandardScaler(), getattr(linear_model, class_name)())
        predicted = model.fit(x[is_train], y[is_train]).predict(x[~is_train])
        assert actual == pytest.approx(score(y[~is_train], predicted), abs=1e-4)


def test_a_sweep_compares_estimators_with_networks_on_the_same_splits():
    methods = "method=fnn_pso,random_forest,gradient_boosting"
    main(["-m", methods, "trials=3", "pso.iterations=20", "hydra.sweep.dir=sweep"])
    assert len({path.read_bytes() for path in Path("sweep").glob("*/splits.csv")}) == 1
    summary = pd.read_csv("sweep/summary.csv")
    assert len(summary) == 3 and summary.accuracy_mean.min() > 0.8
    assert "Random forest" in Path("sweep/report.html").read_text()


def test_loading_an_estimator_requires_trust(train, write_plants, load_run):
    write_plants(target="yield")
    run = train("dataset.path=plants.csv", "method=random_forest", "+estimator.n_estimators=9")
    with pytest.raises(swarmfit.InputError, match="pickled scikit-learn estimators"):
        swarmfit.load(run.directory)
    model = swarmfit.load(run.directory, trust_code=True)
    assert metrics.r2_score(pd.read_csv("plants.csv")["yield"], model.predict("plants.csv")) > 0.9
    assert [len(forest) for forest in model.ensemble.estimators] == [9, 9, 9]
    with pytest.raises(swarmfit.InputError, match="no torch module"):
        model.to_module()

    (run.directory / "results.json").unlink()
    main([f"resume={run.directory}"])
    assert load_run(run.directory).scores == run.scores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("method=sklearn", r"estimator\._target_ must name"),
        ("method=sklearn estimator._target_=sklearn.svm.SVR", "a scikit-learn classifier"),
        ("method=random_forest +estimator.n_estimator=5", "Did you mean n_estimators"),
        ("method=random_forest +estimator.n_estimators=-5", "estimator: The 'n_estimators'"),
    ],
)
def test_an_invalid_estimator_gives_a_short_error(train, arguments, message):
    with pytest.raises(SystemExit, match=message):
        train(*arguments.split())
