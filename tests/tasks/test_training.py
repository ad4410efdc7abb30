"""End-to-end runs of each method: accuracy, outputs, reproducibility and user extensions."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swarmfit

METHODS = ["fnn_pso", "fnn_adam", "kmeans", "fcm", "pso_kmeans"]


def load_weights(run):
    return swarmfit.load(run.directory).state_dict()


def test_default_config_reaches_min_accuracy_on_builtin_datasets(train, builtin_dataset, device):
    run = train(f"dataset={builtin_dataset}", "pso.iterations=200", f"trainer.accelerator={device}")
    min_accuracy = {"mammographic_mass": 0.77, "sonar": 0.74}.get(builtin_dataset, 0.88)
    assert run.get_mean("accuracy") > min_accuracy


@pytest.mark.parametrize("method", METHODS)
def test_run_writes_all_outputs(train, method, device, capsys):
    run = train(
        f"method={method}", "report=true", "pso.iterations=60", f"trainer.accelerator={device}"
    )
    file_names = {path.name for path in run.directory.iterdir()}
    assert {"model.pt", "last.ckpt", "report.html", "predictions.csv", ".hydra"} <= file_names
    expected_fields = {"format": 3, "dataset": "iris", "method": method, "rows": 150, "features": 4}
    assert expected_fields.items() <= run.results.items()
    assert len(run.scores["accuracy"]) == 3 and run.get_mean("accuracy") > 0.6
    assert run.get_mean("accuracy") == pytest.approx(np.mean(run.scores["f1_micro"]))
    assert len(run.read_csv()) == 150

    events = EventAccumulator(str(run.directory)).Reload()
    curve = events.Scalars("test_accuracy/mean" if "fnn" in method else "accuracy/mean")
    assert curve[-1].value == pytest.approx(run.get_mean("accuracy"))
    assert curve[-1].step == max(run.scores["iterations"])
    assert events.PluginTagToContent("hparams")
    assert ("projector_config.pbtxt" in file_names) == ("fnn" not in method)
    stdout, stderr = capsys.readouterr()
    assert not stderr and len(stdout.splitlines()) < 26
    assert stdout.endswith(f"Run directory: {run.directory}\n")


@pytest.mark.parametrize(
    "overrides",
    [[], ["protocol=paper"], ["pso.batch_size=16"], ["pso.patience=2", "pso.inertia=0.1"]],
    ids=["default", "paper", "batches", "patience"],
)
def test_trial_results_are_independent_of_trial_count(train, overrides):
    largest_run, *smaller_runs = (
        train(f"trials={trial_count}", "trainer.accelerator=cpu", *overrides)
        for trial_count in (7, 2, 1)
    )
    for run in smaller_runs:
        expected_weights = load_weights(run)["ensemble.weights"]
        assert load_weights(largest_run)["ensemble.weights"][: len(expected_weights)].equal(
            expected_weights
        )
        assert largest_run.scores["accuracy"][: len(expected_weights)] == run.scores["accuracy"]


@pytest.mark.parametrize("method", METHODS)
def test_seed_determines_scores_and_global_state_is_unchanged(train, method):
    rng_state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    arguments = (f"method={method}", "clusters=7", "pso.iterations=3", "dataset=sonar")
    first, same_seed, other_seed = (train(*arguments, f"seed={seed}").scores for seed in (0, 0, 1))
    assert first == same_seed != other_seed
    assert torch.get_rng_state().equal(rng_state) and torch.get_num_threads() == thread_count


@pytest.mark.parametrize("method", ["fnn_pso", "fnn_adam"])
@pytest.mark.parametrize("target", ["species", "yield"])
def test_fitted_values_are_independent_of_test_rows(train, write_plants, method, target):
    arguments = ("dataset.path=plants.csv", f"method={method}", "trials=1")
    write_plants(target=target)
    before = train(*arguments)
    is_held_out = [row["held_out"] == "true" for row in before.read_csv()]

    def corrupt_test_rows(table):
        for row, is_test_row in zip(table, is_held_out, strict=True):
            label = row[3] if target == "species" else -1.5
            yield [row[0] * 50, "", "sand", label] if is_test_row else row

    write_plants(target=target, edit=corrupt_test_rows)
    after = train(*arguments)
    assert sum(is_held_out) == 37 and before.scores != after.scores
    assert before.scores["penalty"] == after.scores["penalty"]
    torch.testing.assert_close(load_weights(before), load_weights(after), rtol=0, atol=0)


def test_paper_protocol_uses_table_1_unless_overridden(train):
    config = train("dataset=sonar", "protocol=paper", "pso.social=0.3").results["config"]
    table_1 = {"particles": 100, "inertia": 0.9, "cognitive": 0.2, "social": 0.3}
    assert (table_1 | {"clamp": None, "topology": "global"}).items() <= config["pso"].items()
    assert (config["scale"], config["model"]["activation"]) == ("none", "tanh")


def test_paper_protocol_reproduces_table_4(train):
    run = train("method=fcm", "protocol=paper", quick=False)
    published = {
        "accuracy": 0.8867,
        "inter_cluster_distance": 9.994,
        "intra_cluster_distance": 96.9562,
    }
    assert len(run.scores["accuracy"]) == 50
    assert {name: round(run.get_mean(name), 4) for name in published} == published


def test_paper_protocol_reproduces_table_5(train, builtin_dataset):
    """The expected mean and deviation are an independent implementation's, over 48 splits."""
    mean, deviation = {
        "iris": (86.7, 22.2),
        "breast_cancer": (95.2, 1.3),
        "seeds": (83.4, 7.8),
        "mammographic_mass": (78.8, 8.3),
        "sonar": (69.0, 11.3),
    }[builtin_dataset]
    run = train(
        f"dataset={builtin_dataset}", "protocol=paper", "trials=16", "report=false", quick=False
    )
    assert abs(100 * run.get_mean("accuracy") - mean) < 3 * deviation * (1 / 16 + 1 / 48) ** 0.5


def test_early_stopping_requires_patience(train):
    stalling_overrides = ("pso.iterations=233", "pso.inertia=0.1", "pso.social=0.5")
    assert train(*stalling_overrides).scores["iterations"] == [233] * 3
    assert max(train(*stalling_overrides, "pso.patience=8").scores["iterations"]) < 233


@pytest.mark.parametrize("method", ["fnn_pso", "fnn_adam"])
def test_regression_outputs_are_in_target_units(train, write_plants, method):
    y_true = np.array([row[3] for row in write_plants(target="yield")])
    run = train("dataset.path=plants.csv", f"method={method}", "trials=1", quick=False)
    rows = run.read_csv()
    errors = np.array([float(row["prediction"]) for row in rows]) - y_true
    is_held_out = [row["held_out"] == "true" for row in rows]
    assert run.get_mean("r2") > 0.97
    assert run.get_mean("rmse") == pytest.approx(
        np.sqrt(np.mean(errors[is_held_out] ** 2)), rel=1e-3
    )


def test_large_tables_train_on_mini_batches(train, write_plants):
    write_plants(row_count=4000)
    run = train("dataset.path=plants.csv", "pso.iterations=150")
    assert run.results["config"]["pso"]["batch_size"] == 144 and run.get_mean("accuracy") > 0.96


def test_dataset_test_path_rows_are_scored_and_unseen_labels_rejected(train, write_plants):
    write_plants()
    y_true = [row[3] for row in write_plants("test.csv", row_count=40, seed=1)]
    run = train("dataset.path=plants.csv", "dataset.test_path=test.csv", "trials=1")
    predicted = [row["prediction"] for row in run.read_csv("test_predictions.csv")]
    assert (run.results["split"]["train"], run.results["split"]["test"]) == (121, 40)
    assert run.get_mean("accuracy") == pytest.approx(np.mean(np.array(y_true) == predicted))
    write_plants("test.csv", edit=lambda table: [*table, [9, 500, "clay", "ash"]])
    with pytest.raises(SystemExit, match="not in the training data: ash"):
        train("dataset.path=plants.csv", "dataset.test_path=test.csv")


def test_costs_and_class_weights_change_predicted_classes(train):
    Path("rare.csv").write_text(
        "x,y\n"
        + "".join(f"{row % 7}.5,{'rare' if row % 70 == 0 else 'usual'}\n" for row in range(700))
    )

    def count_rare_predictions(*overrides):
        run = train("dataset.path=rare.csv", "pso.iterations=150", *overrides)
        return sum(row["prediction"] == "rare" for row in run.read_csv())

    assert count_rare_predictions() == 0
    assert count_rare_predictions("class_weight=balanced") == 100
    assert count_rare_predictions("loss=[[0,30],[1,0]]", "pso.penalty=0.05") == 100


@pytest.mark.parametrize("method", ["kmeans", "fcm", "pso_kmeans"])
def test_cosine_clusters_the_directions_of_unscaled_rows(train, method):
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    x = (np.eye(3)[y] + rng.normal(0, 0.1, (90, 3))) * rng.lognormal(0, 2, (90, 1))
    np.savetxt("rays.csv", np.c_[x, y], delimiter=",", header="a,b,c,class", comments="")
    run = train("dataset.path=rays.csv", f"method={method}", "clustering.metric=cosine")
    assert run.get_mean("accuracy") == 1 and run.results["config"]["scale"] == "none"
    assert list(swarmfit.load(run.directory).predict(np.eye(3) * 1e-3).astype(float)) == [0, 1, 2]


def test_custom_rule_updates_particles(train):
    code = """
class AttractorRule:
    def move(self, swarm):
        return swarm.attractor() + 0.1 * (1 - swarm.progress) * swarm.normals()

class StationaryRule:
    def move(self, swarm):
        return swarm.position
"""
    Path("custom_rules.py").write_text(code)
    moving, stationary = (
        train(f"pso.rule=custom_rules.{name}", "pso.iterations=100")
        for name in ("AttractorRule", "StationaryRule")
    )
    assert moving.get_mean("accuracy") > 0.9
    assert stationary.get_mean("gbest_loss") > 2 * moving.get_mean("gbest_loss")


def test_custom_module_trains_with_custom_loss(train, write_plants):
    Path("custom_code.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, features, outputs, width):\n"
        "        super().__init__(nn.Linear(features, width), nn.Linear(width, outputs))\n"
        "def compute_mape(outputs, target):\n"
        "    return 100 * (outputs[:, 0] / target - 1).abs().mean()\n"
    )
    y_true = np.array([row[3] for row in write_plants(target="yield")])
    overrides = (
        "model._target_=custom_code.Net",
        "+model.width=4",
        "loss=custom_code.compute_mape",
    )
    run = train("dataset.path=plants.csv", *overrides, "pso.iterations=200", "trials=1")
    predicted = swarmfit.load(run.directory, trust_code=True).predict("plants.csv")
    percent_errors = 100 * abs(predicted / y_true - 1)
    is_held_out = [row["held_out"] == "true" for row in run.read_csv()]
    assert run.get_mean("cost") == pytest.approx(percent_errors[is_held_out].mean(), rel=1e-2)
    assert run.get_mean("cost") < 2


def test_cluster_count_is_selected_for_unlabelled_data(train):
    blobs = np.random.default_rng(0).normal(size=(200, 2)) + 20 * (np.arange(200) % 4)[:, None]
    np.save("blobs.npy", blobs)
    run = train("dataset.path=blobs.npy", "dataset.target=null", "method=kmeans")
    assert run.results["selection"]["best"] == 4 and "accuracy" not in run.scores
    assert len({(row["prediction"], index % 4) for index, row in enumerate(run.read_csv())}) == 4


def test_collapsed_fuzzy_centers_produce_warning(train, capsys):
    train("dataset=sonar", "method=fcm", "clustering.m=3")
    assert "Warning: With m=3 centres collapsed" in capsys.readouterr().out
