import pickle
from inspect import signature

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import cluster as reference
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import swarmfit
from swarmfit.sklearn import FuzzyCMeans, KMeans, PSOClassifier, PSOKMeans, PSORegressor

CLUSTERERS = [KMeans, FuzzyCMeans, PSOKMeans]
RANDOM_INIT_FAILURES = {  # scikit-learn's KMeans is also expected to fail this check.
    "check_sample_weight_equivalence_on_dense_data": "weighted and repeated rows differ in init"
}


@pytest.mark.filterwarnings("ignore::swarmfit.SwarmfitWarning")
@pytest.mark.parametrize(
    ("estimator", "expected_failures"),
    [
        (KMeans(), RANDOM_INIT_FAILURES),
        (FuzzyCMeans(), RANDOM_INIT_FAILURES),
        (PSOKMeans(swarm_iterations=2), RANDOM_INIT_FAILURES),
        (PSOClassifier(4, particles=10, max_iter=40, pso={"clamp": 0.5}), RANDOM_INIT_FAILURES),
        (PSORegressor(4, particles=20, max_iter=50, pso={"clamp": 0.3}), RANDOM_INIT_FAILURES),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn_estimator_checks_pass(estimator, expected_failures):
    check_estimator(estimator, expected_failed_checks=expected_failures, on_skip=None)


@pytest.mark.parametrize("estimator_class", CLUSTERERS)
def test_clustering_estimator_matches_its_module(estimator_class):
    x = make_blobs(300, centers=5, random_state=0)[0]
    module_class = getattr(swarmfit, estimator_class.__name__)
    fitted_module = module_class(5, n_trials=3, seed=7).fit(x)
    estimator = estimator_class(5, n_init=3, random_state=7).fit(x)
    assert np.array_equal(estimator.labels_, fitted_module.predict(x))
    assert estimator.inertia_ == fitted_module.objective.min()
    module_parameters = signature(module_class).parameters
    for name, value in estimator_class().get_params().items():
        assert (
            value is None
            or name not in module_parameters
            or module_parameters[name].default == value
        )


@pytest.mark.parametrize("estimator_class", [*CLUSTERERS, PSOClassifier, PSORegressor])
def test_pickle_refers_to_public_module(estimator_class):
    reference_path = f"swarmfit.sklearn\n{estimator_class.__name__}\n".encode()
    assert reference_path in pickle.dumps(estimator_class(), protocol=0)


def test_kmeans_agrees_with_scikit_learn():
    x = load_iris().data
    weights = np.arange(150) % 3 + 1.0
    actual, expected = (
        estimator_class(3, init=x[[0, 60, 120]], n_init=1, tol=0).fit(x, sample_weight=weights)
        for estimator_class in (KMeans, reference.KMeans)
    )
    assert np.array_equal(actual.labels_, expected.labels_)
    assert actual.inertia_ == pytest.approx(expected.inertia_)
    assert actual.score(x[::2]) == pytest.approx(expected.score(x[::2]))
    np.testing.assert_allclose(actual.transform(x), expected.transform(x), atol=1e-6)


@pytest.mark.parametrize("estimator_class", CLUSTERERS)
def test_clustering_estimator_supports_grid_search_over_dataframe_pipeline(estimator_class):
    frame = pd.DataFrame(make_blobs(120, centers=3, random_state=1)[0], columns=["a", "b"])
    pipeline = make_pipeline(StandardScaler(), estimator_class(random_state=0)).set_output(
        transform="pandas"
    )
    name = estimator_class.__name__.lower()
    search = GridSearchCV(pipeline, {f"{name}__n_clusters": [1, 3]}, cv=2).fit(frame)
    assert list(search.transform(frame)) == [f"{name}{cluster}" for cluster in range(3)]


def test_default_classifier_accepts_dataframe_with_missing_values_and_string_labels():
    iris = load_iris(as_frame=True)
    x, y = iris.data * [1e6, 1, 1e-6, 1], iris.target_names[iris.target]
    x.iloc[::20, 1] = np.nan
    x, new_x, y, new_y = train_test_split(x, y, stratify=y, random_state=0)
    model = pickle.loads(pickle.dumps(PSOClassifier(random_state=0).fit(x, y)))
    assert model.score(new_x, new_y) > 0.9
    with pytest.raises(ValueError, match="feature names"):
        model.predict(new_x.iloc[:, ::-1])


def test_regressor_predicts_in_target_units_and_supports_grid_search():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = 1e9 + 1e3 * np.abs(x[:, 0])
    search = GridSearchCV(PSORegressor(n_init=2, random_state=0), {"max_iter": [1, 150]}, cv=2)
    assert search.fit(x, y).best_params_ == {"max_iter": 150}
    assert search.best_score_ > 0.9


def test_cost_matrix_shifts_predictions():
    x, y = make_blobs(200, centers=[[0, 0], [1, 0]], random_state=0)
    low_positive_rate, high_positive_rate = (
        PSOClassifier(loss=costs, random_state=0).fit(x, y).predict(x).mean()
        for costs in ([[0, 10], [1, 0]], [[0, 1], [10, 0]])
    )
    assert low_positive_rate < 0.3 < 0.7 < high_positive_rate


@pytest.mark.parametrize("y", [[0, 0, 0, 1], [0, 1, 1, 1], [0, 1, 1, 0]])
def test_classifier_fits_truth_table(y):
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert PSOClassifier(random_state=0).fit(x, y).score(x, y) == 1


def test_regressor_fits_small_sine_sample():
    x = np.linspace(0, 2 * np.pi, 36)[:, None]
    assert PSORegressor(random_state=0).fit(x, np.sin(x[:, 0])).score(x, np.sin(x[:, 0])) > 0.99


def test_groups_prevent_leakage_in_penalty_selection():
    generator, subject = np.random.default_rng(0), np.arange(300) % 60
    x, y = generator.normal(size=(60, 10))[subject], generator.integers(2, size=60)[subject]
    ungrouped, grouped = (
        PSOClassifier(random_state=0).fit(x, y, groups) for groups in (None, subject)
    )
    assert ungrouped.penalty_ < 1 < grouped.penalty_


@pytest.mark.parametrize("estimator_class", [PSOClassifier, PSORegressor])
@pytest.mark.parametrize("settings", [{}, {"pso": {"batch_size": 16}}, {"rule": "adaptive"}])
def test_networks_fit_with_a_default_dtype_of_float64(estimator_class, settings):
    x, y = load_iris(return_X_y=True)
    estimator = estimator_class(4, max_iter=30, random_state=0, **settings)
    expected = estimator.fit(x, y).predict(x)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_allclose(estimator.fit(x, y).predict(x), expected, rtol=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)


def test_predict_memory_does_not_grow_with_n_init():
    x = np.random.default_rng(0).normal(size=(50_000, 10))
    estimator = PSOClassifier(n_init=10, max_iter=5, penalty=0).fit(x[:50], x[:50, 0] > 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        probabilities = estimator.predict_proba(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < x.nbytes
    np.testing.assert_allclose(probabilities[-3:], estimator.predict_proba(x[-3:]))


@pytest.mark.parametrize("estimator_class", CLUSTERERS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_assigned_cluster_centers_are_used(estimator_class, metric):
    x = load_iris().data
    estimator = estimator_class(3, n_init=2, metric=metric, random_state=0).fit(x)
    estimator.cluster_centers_ = x[[0, 50, 100, 149]]
    expected = pairwise_distances(x, estimator.cluster_centers_, metric=metric)
    np.testing.assert_allclose(estimator.transform(x), expected, atol=1e-6)
    assert np.array_equal(estimator.predict(x), expected.argmin(1))
    assert len(estimator.get_feature_names_out()) == 4
    if estimator_class is FuzzyCMeans:
        assert np.array_equal(estimator.predict_proba(x).argmax(1), expected.argmin(1))


def test_regressor_predicts_positive_values_for_count_target():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(300, 2))
    y = generator.poisson(np.exp(x[:, 0]))
    predicted = PSORegressor(random_state=0).fit(x, y).predict(x)
    assert predicted.min() > 0 and predicted.sum() == pytest.approx(y.sum(), rel=0.05)


def test_unavailable_device_raises_input_error():
    with pytest.raises(swarmfit.InputError, match="device='cuda:99' cannot be used"):
        KMeans(2, device="cuda:99").fit(np.eye(3))


@pytest.mark.parametrize("batch_size", [None, 64])
def test_sample_weight_sets_the_fitted_mean_and_probability(batch_size):
    x, y = np.zeros((400, 1)), np.arange(400) % 2
    weights, settings = (
        1 + 2 * y,
        {"random_state": 0, "penalty": 0, "pso": {"batch_size": batch_size}},
    )
    classifier = PSOClassifier(max_iter=400, **settings).fit(x, y, sample_weight=weights)
    assert classifier.predict_proba(x[:1])[0, 1] == pytest.approx(0.75, abs=0.04)
    regressor = PSORegressor(max_iter=400, **settings).fit(x, y - 0.5, sample_weight=weights)
    assert regressor.predict(x[:1])[0] == pytest.approx(0.25, abs=0.04)


def test_rows_with_zero_weight_have_no_effect():
    x = np.random.default_rng(0).normal(size=(80, 2))
    y, estimator = x.sum(1), PSORegressor(max_iter=30, random_state=0)
    expected = estimator.fit(x[:60], y[:60]).predict(x)
    y[60:] = 1000
    actual = estimator.fit(x, y, sample_weight=np.arange(80) < 60).predict(x)
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize("estimator", [PSOClassifier(max_iter=100), PSORegressor(), KMeans(2)])
@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_text_columns_are_one_hot_encoded(estimator, dtype):
    soil = pd.Series(["clay", "sand"] * 30, dtype=dtype)
    frame, y = pd.DataFrame({"size": np.linspace(0, 0.1, 60), "soil": soil}), np.arange(60) % 2
    estimator = pickle.loads(pickle.dumps(estimator.set_params(random_state=0).fit(frame, y)))
    predicted = estimator.predict(frame).round()
    assert (predicted == y).all() or (isinstance(estimator, KMeans) and (predicted != y).all())
    assert estimator.predict(frame[1:2]).round() == predicted[1]
    assert list(estimator.feature_names_in_) == ["size", "soil"]
    with pytest.raises(swarmfit.InputError, match="X must be a DataFrame"):
        estimator.predict(np.zeros((1, 2)))
