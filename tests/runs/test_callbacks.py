"""Lightning callbacks, loggers and validation, from the config."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swarmfit
from swarmfit.cli.train import main

METHODS = pytest.mark.parametrize("method", ["method=fnn_pso", "method=fnn_adam"])
CALLBACK_SOURCE = """
import os, signal
from pathlib import Path
from pytorch_lightning import Callback

class Recorder(Callback):
    def on_validation_end(self, trainer, task):
        with Path("validation.txt").open("a") as file:
            print(trainer.global_step, float(trainer.callback_metrics["val_loss"]), file=file)

class Interrupter(Callback):
    def __init__(self, iteration):
        self.iteration = iteration
    def on_train_batch_end(self, trainer, task, *_):
        if task.completed_units == self.iteration:
            signal.raise_signal(signal.SIGINT)

class Stopper(Callback):
    def on_train_batch_end(self, trainer, task, *_):
        trainer.should_stop = task.completed_units == 3
"""
# No step improves by `min_delta`, so training stops after 1 + `patience` steps.
STOP_AFTER_SIX_STEPS = (
    "callbacks.early_stopping.patience=5",
    "+callbacks.early_stopping.min_delta=100",
)


@pytest.fixture(autouse=True)
def write_callback_module():
    Path("my_callbacks.py").write_text(CALLBACK_SOURCE)


@METHODS
def test_an_early_stopped_run_is_scored_and_reported(train, method):
    run = train(method, "callbacks=early_stopping", *STOP_AFTER_SIX_STEPS, "report=true")
    assert run.scores["iterations"] == [6, 6, 6] and (run.directory / "report.html").exists()
    assert np.load(run.directory / "details.npz")["curve_val_loss"].shape == (3, 6)


def test_validation_rows_come_from_the_training_rows(train, write_plants):
    write_plants()
    arguments = "dataset.path=plants.csv", "trials=1"
    plain, run = train(*arguments), train(*arguments, "+callbacks.a._target_=my_callbacks.Recorder")
    before, after = (
        np.array([row["trial_0"] for row in item.read_csv("splits.csv")]) for item in (plain, run)
    )
    assert ((before == "test") == (after == "test")).all() and (after == "validation").sum() == 17
    assert [row["held_out"] == "true" for row in run.read_csv()] == (after == "test").tolist()

    model = swarmfit.load(run.directory)
    with Path("plants.csv").open(encoding="utf-8") as file:
        y = np.array([model.schema.classes.index(row["species"]) for row in csv.DictReader(file)])
    is_validation = after == "validation"
    expected = log_loss(y[is_validation], model.predict_proba("plants.csv")[is_validation])
    steps, losses = np.loadtxt("validation.txt").T
    assert steps.tolist() == [*range(1, 31)] and losses[-1] == pytest.approx(expected, rel=1e-4)


@METHODS
def test_a_second_logger_gets_the_same_curves_as_tensorboard(train, method):
    run = train(method, "logger=csv", "split.monitor=0.25")
    with (run.directory / "csv/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(run.directory)).Reload()
    for name in "val_loss", "train_accuracy/mean":
        actual = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert actual == pytest.approx({event.step: event.value for event in events.Scalars(name)})
        assert list(actual) == [*range(1, 31)]


@METHODS
def test_model_checkpoint_keeps_the_step_of_lowest_validation_loss(train, method):
    run = train(method, "callbacks=model_checkpoint")
    losses = np.load(run.directory / "details.npz")["curve_val_loss"].mean(0)
    (path,) = run.directory.glob("checkpoints/*.ckpt")
    assert torch.load(path)["progress"]["done"] == losses.argmin() + 1


@METHODS
def test_resume_is_exact_with_callbacks(train, load_run, method):
    arguments = method, "callbacks=[early_stopping,model_checkpoint]", *STOP_AFTER_SIX_STEPS
    expected = train(*arguments)
    interrupter = "+callbacks.a={_target_:my_callbacks.Interrupter,iteration:3}"
    with pytest.raises(SystemExit, match="130"):
        train(*arguments, interrupter)
    with pytest.raises(SystemExit, match=r"callbacks\.a\._target_='my_callbacks\.Interrupter'"):
        main(["resume=run1"])
    main(["resume=run1", "trust_code=true"])
    assert load_run(Path("run1")).scores == expected.scores
    curves = [np.load(f"run{index}/details.npz")["curve_val_loss"] for index in (0, 1)]
    np.testing.assert_array_equal(*curves)

    (expected.directory / "results.json").unlink()  # The checkpoint holds the early stop.
    main([f"resume={expected.directory}"])
    assert load_run(expected.directory).scores == expected.scores


def test_a_stored_config_cannot_redirect_a_built_in_writer(train):
    run = train("callbacks=model_checkpoint")
    (run.directory / "results.json").unlink()
    path = run.directory / ".hydra/run.yaml"
    manifest = yaml.safe_load(path.read_text())
    manifest["config"]["callbacks"]["model_checkpoint"]["filename"] = "../../elsewhere"
    path.write_text(yaml.safe_dump(manifest))
    with pytest.raises(SystemExit, match="trust_code=true"):
        main([f"resume={run.directory}"])


def test_a_stop_during_the_warm_up_still_fits_the_decision_rule(train):
    run = train("loss=f1_macro", "+callbacks.a._target_=my_callbacks.Stopper")
    assert run.scores["iterations"] == [3, 3, 3]
    assert swarmfit.load(run.directory).decision is not None


def test_a_clustering_takes_callbacks_and_loggers(train):
    run = train("method=kmeans", "logger=csv", "+callbacks.a._target_=my_callbacks.Recorder")
    assert "objective/mean" in (run.directory / "csv/version_0/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("callbacks=early_stopping method=kmeans", "monitors val_loss, which requires a network"),
        ("callbacks=early_stopping split.monitor=0", r"split\.monitor above 0"),
        ("callbacks=early_stopping callbacks.early_stopping.monitor=test_r2/mean", "test rows"),
        ("callbacks=early_stopping callbacks.early_stopping.monitor=val_los", "Did you mean"),
        ("callbacks=early_stopping +callbacks.early_stopping.patiense=1", "Did you mean patience"),
        ("+callbacks.a._target_=torch.nn.ReLU", "must name a pytorch_lightning Callback"),
        ("+logger.a.name=b", r"logger\.a\._target_ must name"),
        ("trainer.logger={_target_:a.B}", r"Use \+logger\.NAME"),
    ],
)
def test_invalid_callback_setting_gives_a_short_error(train, arguments, message):
    with pytest.raises(SystemExit, match=message):
        train(*arguments.split())


def test_unknown_logger_is_rejected_before_the_run_directory_is_created(train):
    with pytest.raises(SystemExit, match=r"logger\.a\._target_: cannot import"):
        train("+logger.a._target_=missing.Logger")
    assert not Path("run0").exists()
