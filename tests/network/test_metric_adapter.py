"""Torchmetrics metrics as losses and as reported scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from sklearn import metrics

from swarmfit.import_policy import import_object
from swarmfit.network import metric_adapter
from swarmfit.network.losses import resolve_loss

CLASSIFICATION_SPECS = [
    {"_target_": f"torchmetrics.{name}", **options}
    for name, options in [
        ("F1Score", {}),
        ("F1Score", {"average": "macro"}),
        ("FBetaScore", {"beta": 2.0, "average": "weighted", "threshold": 0.3}),
        ("Specificity", {"average": "macro"}),
        ("HammingDistance", {}),
        ("MatthewsCorrCoef", {}),
        ("CohenKappa", {"weights": "linear"}),
        ("JaccardIndex", {}),
        ("AUROC", {}),
        ("AUROC", {"average": "weighted"}),
        ("AveragePrecision", {}),
    ]
]


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("spec", CLASSIFICATION_SPECS, ids=lambda spec: str([*spec.values()]))
def test_each_particles_loss_equals_the_metric_on_its_valid_rows(spec, class_count, monkeypatch):
    logits = torch.randn(2, 3, class_count, 40)
    logits[..., 20:30] = logits[..., :10]  # ties
    labels, weight = torch.randint(class_count, (2, 1, 40)), torch.ones(2, 1, 40)
    weight[1, :, 33:] = 0
    loss = resolve_loss(spec, class_count, has_padding=True)
    if "AveragePrecision" not in spec["_target_"]:  # The others never call `update`.
        monkeypatch.setattr("swarmfit.network.losses.compute_score", None)
    actual = loss.reduce_sums(loss.compute_sums(logits, labels, weight))

    options = {name: value for name, value in spec.items() if name != "_target_"}
    options |= {"task": "binary" if class_count == 2 else "multiclass", "num_classes": class_count}
    for trial, particle in np.ndindex(2, 3):
        metric, rows = import_object("", spec["_target_"])(**options), weight[trial, 0] > 0
        probabilities = logits[trial, particle].softmax(0).T[rows]
        score = metric(
            probabilities[:, 1] if class_count == 2 else probabilities, labels[trial, 0, rows]
        )
        expected = score if "Hamming" in spec["_target_"] else 1 - score
        assert actual[trial, particle] == pytest.approx(float(expected), abs=1e-5)


def test_matthews_coefficient_of_a_constant_prediction_is_zero():
    metric = torchmetrics.MatthewsCorrCoef("multiclass", num_classes=3)
    logits, labels = torch.eye(3)[0].view(1, 1, 3, 1).expand(1, 1, 3, 6), torch.arange(6) % 3
    valid_mask = torch.ones(1, 1, 6, dtype=torch.bool)
    assert metric_adapter.vectorise_metric(metric)(logits, labels.view(1, 1, 6), valid_mask) == 0


@pytest.mark.parametrize(
    ("target", "path", "reference"),
    [
        ("species", "torchmetrics.MatthewsCorrCoef", metrics.matthews_corrcoef),
        (
            "yield",
            "torchmetrics.MeanAbsolutePercentageError",
            metrics.mean_absolute_percentage_error,
        ),
    ],
)
def test_a_metric_is_minimized_and_reported(train, write_plants, capsys, target, path, reference):
    write_plants(target=target)
    arguments = f"loss={path}", f"+metrics.extra._target_={path}", "trials=1", "pso.iterations=100"
    run = train("dataset.path=plants.csv", f"dataset.target={target}", *arguments, "report=true")
    rows = pd.read_csv(run.directory / "predictions.csv").query("held_out")
    expected = reference(pd.read_csv("plants.csv")[target][rows.index], rows.prediction)
    loss = 1 - expected if target == "species" else expected
    assert run.get_mean("extra") == pytest.approx(expected, rel=1e-3)
    assert run.get_mean("cost") == pytest.approx(loss, abs=1e-4) and loss < 0.3
    assert "extra" in run.results["baselines"]["linear"] and "extra" in capsys.readouterr().out
    assert "extra" in (run.directory / "report.html").read_text()


def test_a_custom_loss_sees_no_padding_rows(train):
    Path("row_loss.py").write_text("def count(outputs, y):\n    return len(y) + 0 * outputs.sum()")
    run = train("loss=row_loss.count", "split.folds=4", "trials=4", "pso.iterations=2")
    assert sorted(run.scores["cost"]) == [37, 37, 38, 38]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+metrics.a._target_=torchmetrics.ConfusionMatrix", "must return one number"),
        ("+metrics.a._target_=torchmetrics.classification.BinaryAUROC", "requires 2 classes"),
        ("+metrics.a._target_=torchmetrics.R2Score", "fails on this target"),
        ("+metrics.accuracy._target_=torchmetrics.Accuracy", "name of a built-in score"),
        ("loss=torchmetrics.functional.accuracy", "must be a torchmetrics class"),
    ],
)
def test_an_unsuitable_metric_is_refused_before_training(train, override, message):
    with pytest.raises(SystemExit, match=message):
        train(override)
    assert not Path("run0").exists()
