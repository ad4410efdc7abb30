"""The train and predict commands: errors, overrides, output, sweeps and tuning."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import swarmfit
from swarmfit.cli import predict
from swarmfit.cli.train import main
from swarmfit.config.run import get_default_config
from swarmfit.errors import InputError

SMALL_RUN = ["trials=2", "pso.iterations=10", "report=false"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dataset=sonr", "dataset must be one of .*Did you mean sonar"),
        ("method=svm", "method must be one of .*fnn_pso"),
        ("trials=0", "trials must be an integer >= 1"),
        ("trials=1000000000", "trials must be at most 10,000"),
        ("model.hidden=[100000,100000,100000]", "limit is half of"),
        ("seed=-1", "seed must be"),
        ("pso.particles=-1 method=kmeans", "pso.particles must be an integer"),
        ("pso.inertia=[0.9,0.1]", r"pso.inertia must be a range \[low,high\]"),
        ("pso.particle=3", "Unknown key pso.particle.*Did you mean pso.particles"),
        ("pso.particles=1000000000", "limit is half of .* Lower trials, pso.particles"),
        ("model.activation=tan", "model.activation must be one of .*tanh"),
        ("model._target_=os.system", "must name a torch.nn.Module"),
        ("loss=f1_macro method=fnn_adam", "no gradient"),
        ("loss=[[0,1],[1,0]]", "3 × 3 matrix"),
        ("adam.learning_rate=0 method=fnn_adam", "adam.learning_rate must be"),
        ("method=fcm clustering.m=1", "clustering.m.* > 1"),
        ("method=kmeans clusters=151", "clusters must be at most the 150 rows"),
        ("method=pso_kmeans pso.rule=adaptive", "pso_kmeans does not use pso.rule.*inertia"),
        ("method=pso_kmeans pso.bounds=[0,1] pso.boundary=reflect", "use pso.boundary, pso.bounds"),
        ("split.test=1", "split.test must be a finite number > 0 and < 1"),
        ("trainer.accelerator=tpu", "trainer.accelerator must be one of"),
        ("trainer.device=2", "Did you mean devices"),
        ("trainer.num_nodes=2", "torchrun or Slurm"),
        ("dataset=iris dataset.path=other.csv", "takes no path"),
        ("dataset=file", "add dataset.path"),
        ("dataset.path=missing.csv", "missing.csv"),
        ("dataset=iris,sonar", "Add -m"),
        ("resume=missing", "contains no started run"),
        ("-m dataset=iris,sonr", "Did you mean sonar"),
    ],
)
def test_invalid_argument_reports_error_and_writes_no_output(arguments, message, capsys):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        main(arguments.split())
    assert not list(Path().glob("outputs/*")) and not capsys.readouterr().err


def test_every_pso_key_changes_pso_kmeans_estimator_or_is_rejected(monkeypatch):
    values = {"rule": "elite", "inertia": "[0.1,0.2]", "schedule": "linear", "topology": "ring"}
    values |= {"memory": "false", "bounds": "[0,1]", "boundary": "reflect", "start": "unit"}
    values |= {"decision": "likeliest", "warm_up": 0.5}

    def raise_estimator_settings(self, *_, **__):
        raise InputError(f"fitted {self.particles, self.swarm_iterations, self.rule}")

    def get_error_message(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["method=pso_kmeans", "trainer.enable_progress_bar=false", *arguments])
        return str(exit_info.value)

    monkeypatch.setattr(swarmfit.PSOKMeans, "fit", raise_estimator_settings)
    default_message = get_error_message()
    for key in get_default_config()["pso"]:
        message = get_error_message(f"pso.{key}={values.get(key, 5)}")
        assert f"does not use pso.{key}." in message or (
            "fitted" in message and message != default_message
        )


@pytest.mark.parametrize("method", ["fnn_pso", "kmeans"])
def test_unseen_category_in_test_file_warns(train, write_plants, method, capsys):
    write_plants()
    write_plants("test.csv", 30, seed=1, edit=lambda rows: [[9, 500, "peat", "oak"], *rows])
    arguments = "dataset.path=plants.csv", f"method={method}", "dataset.test_path=test.csv"
    (warning,) = train(*arguments).results["warnings"]
    assert all(word in warning for word in ("dataset.test_path", "soil", "peat"))
    assert f"Warning: {warning}" in capsys.readouterr().out
    write_plants("test.csv", 30, seed=1)
    assert train(*arguments).results["warnings"] == []


def test_cuda_accelerator_without_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(SystemExit, match="requires a GPU"):
        main(["trainer.accelerator=cuda"])


def test_out_of_memory_error_names_keys_to_reduce(monkeypatch):
    monkeypatch.setattr("swarmfit.swarm.Swarm.get_best", lambda _: torch.empty(2**60))
    with pytest.raises(SystemExit, match=r"Out of memory\. Lower trials"):
        main(SMALL_RUN)


def test_help_uses_custom_template(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "python train.py dataset=sonar" in capsys.readouterr().out


def test_train_script_prints_progress_bar_table_and_run_directory(start_process):
    lines = start_process("dataset=sonar", "pso.iterations=10").communicate()[0].splitlines()
    assert "10/10 iterations" in lines[0] and "fnn_pso on sonar" in lines[1] and len(lines) < 16
    assert Path(lines[-1].removeprefix("Run directory: "), "report.html").exists()


def test_path_and_target_may_contain_special_characters(train, write_plants, capsys):
    write_plants(path := "my plants [é, 2] (1).csv")
    Path(path).write_text(Path(path).read_text().replace("species", "tree (kind)"))
    run = train("dataset=file", f"dataset.path={path}", "dataset.target=tree (kind)")
    expected_prefix = "Read 121 rows and 3 features. Target: tree (kind), with 2 classes"
    assert capsys.readouterr().out.startswith(expected_prefix)
    assert run.results["dataset"] == "my plants [é, 2] (1)"


def test_separators_and_lists_need_no_quotes(train, write_plants):
    write_plants()
    pd.read_csv("plants.csv").to_csv("plants.csv", sep=";", decimal=",", index=False)
    options = ("dataset.delimiter=;", "dataset.decimal=,", "dataset.drop=soil,0")
    assert train("dataset.path=plants.csv", *options).results["feature_names"] == ["depth"]


def test_sweep_applies_reader_options_only_to_file_dataset(write_plants, load_run):
    write_plants()
    overrides = ["dataset.path=plants.csv", "dataset.drop=[soil]", "hydra.sweep.dir=sweep"]
    main(["-m", "dataset=iris,file", "method=kmeans", *overrides, *SMALL_RUN])
    runs = [load_run(directory).results for directory in sorted(Path("sweep").glob("?_*"))]
    assert [(run["dataset"], run["features"]) for run in runs] == [("iris", 4), ("plants", 2)]


def test_local_yaml_file_defines_or_overrides_dataset(train, write_plants):
    write_plants()
    Path("conf/dataset").mkdir(parents=True)
    Path("conf/dataset/garden.yaml").write_text(
        "path: plants.csv\ndrop: [depth]\npso: {default: {particles: 7}}"
    )
    results = train("dataset=garden").results
    assert (results["dataset"], results["features"]) == ("garden", 2)
    assert results["config"]["pso"]["particles"] == 7
    Path("conf/dataset/iris.yaml").write_text("built_in: true\npso: {default: {particles: 9}}")
    assert train().results["config"]["pso"]["particles"] == 9


@pytest.mark.parametrize(
    ("method", "column_prefix", "min_accuracy"),
    [("fnn_pso", "probability", 0.85), ("fcm", "membership", 0.55)],
)
def test_predict_matches_columns_by_name(
    train, write_plants, method, column_prefix, min_accuracy, capsysbinary
):
    write_plants()
    run = train("dataset.path=plants.csv", f"method={method}", "pso.iterations=100")
    write_plants("new.csv", row_count=30, seed=1)
    frame = pd.read_csv("new.csv")
    frame[["soil", "depth", "size"]].assign(extra=1).to_csv("reordered.csv", sep=";", index=False)
    capsysbinary.readouterr()
    predict.main([str(run.directory), "reordered.csv"])
    output = pd.read_csv(io.BytesIO(capsysbinary.readouterr().out))

    predictor, predictions = swarmfit.load(run.directory), list(output["prediction"])
    assert predictions == list(predictor.predict("new.csv")) == list(predictor.predict(frame))
    assert (output["prediction"] == frame["species"]).mean() > min_accuracy
    np.testing.assert_allclose(output.filter(like=column_prefix).sum(axis=1), 1, rtol=1e-5)

    frame.drop(columns="depth").to_csv("incomplete.csv", index=False)
    with pytest.raises(SystemExit, match="depth"):
        predict.main([str(run.directory), "incomplete.csv"])
    with pytest.raises(SystemExit, match="is the input file"):
        predict.main([str(run.directory), "new.csv", "-o", "new.csv"])


def test_predictions_average_only_trials_that_held_out_the_row(train):
    frames = [pd.DataFrame(train(f"trials={trial_count}").read_csv()) for trial_count in (1, 2)]
    held_out_by_first, held_out_by_either = (frame["held_out"] == "true" for frame in frames)
    assert held_out_by_first.sum() == 45 < held_out_by_either.sum() < 90
    probabilities = [frame.filter(like="probability").astype(float) for frame in frames]
    is_unchanged = np.isclose(*probabilities, rtol=1e-4).all(1)
    assert is_unchanged.any() and not (is_unchanged & ~held_out_by_first).any()


def test_formula_label_is_escaped_in_predictions(train, write_plants):
    write_plants(edit=lambda table: ([*row[:3], row[3].replace("oak", "=1+1")] for row in table))
    labels = {row["prediction"] for row in train("dataset.path=plants.csv").read_csv()}
    assert labels == {"'=1+1", "élm"}


def test_sweep_reports_successful_and_failed_jobs(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["-m", "method=kmeans,fnn_pso", "trials=2,0", "pso.iterations=10"])
    (sweep_directory,) = Path("outputs").iterdir()
    with (sweep_directory / "summary.csv").open(encoding="utf-8-sig") as file:
        assert {"kmeans", "fnn_pso"} <= {row["method"] for row in csv.DictReader(file)}
    assert "trials must be an integer" in (sweep_directory / "report.html").read_text()
    assert "trials must be an integer" in capsys.readouterr().out


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_sweep_matches_serial_sweep(launcher, load_run, start_process):
    arguments = ["-m", "method=fnn_pso,kmeans", *SMALL_RUN]
    process = start_process(*arguments, f"hydra/launcher={launcher}", "hydra.sweep.dir=parallel")
    main([*arguments, "hydra.sweep.dir=serial"])
    assert "Sweep directory: parallel" in process.communicate()[0] and process.returncode == 0
    for job_name in ("0_iris_fnn_pso_default", "1_iris_kmeans_default"):
        expected = load_run(Path("serial", job_name)).scores
        for name, values in load_run(Path("parallel", job_name)).scores.items():
            assert values == pytest.approx(expected[name], rel=1e-6)


def test_tuning_ignores_test_rows_and_writes_dataset_config(train, write_plants):
    def run_tuning(sweep_directory):
        overrides = ["hydra.sweeper.n_trials=3", f"hydra.sweep.dir={sweep_directory}"]
        main(["dataset.path=plants.csv", "tune=pso", *SMALL_RUN, *overrides])
        file_names = "plants.yaml", "optimization_results.yaml"
        return [Path(sweep_directory, name).read_text() for name in file_names]

    def get_test_mask(run):
        return [row["held_out"] == "true" for row in run.read_csv()]

    def corrupt_test_rows(table):
        for row, is_test_row in zip(table, test_mask, strict=True):
            yield [9, 9, *row[2:]] if is_test_row else row

    write_plants()
    test_mask = get_test_mask(train("dataset.path=plants.csv", "split.shared=true"))
    expected_files = run_tuning("first")
    write_plants(edit=corrupt_test_rows)
    assert run_tuning("second") == expected_files

    Path("conf/dataset").mkdir(parents=True)
    shutil.copy("first/plants.yaml", "conf/dataset")
    tuned_parameters = yaml.safe_load(expected_files[0])["pso"]["default"]
    assert "inertia" in tuned_parameters
    assert get_test_mask(train("dataset=plants", "seed=5")) == test_mask
    pso_config = train("dataset=plants", quick=False).results["config"]["pso"]
    assert tuned_parameters.items() <= pso_config.items()
