"""Resuming runs and sweeps after a signal, a trainer limit, a killed process or a full disk."""

import os
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest

from swarmfit.cli import report
from swarmfit.cli.train import main
from swarmfit.storage.serialization import load_archive
from swarmfit.tasks import clustering

SMALL_RUN = ["trials=2", "pso.iterations=10", "baselines=false", "report=false"]
SMALL_SWEEP = ["-m", "method=fnn_pso,kmeans", "seed=0,1", *SMALL_RUN]
LONG_RUN = ["trials=2", "pso.iterations=1500", "pso.particles=10", "checkpoint_seconds=0"]


def wait_for_file(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("arguments", "signal_number"),
    [
        (["method=fnn_pso"], signal.SIGINT),
        (["pso.rule=adaptive", "model.hidden=[3]"], signal.SIGINT),
        (["pso.batch_size=16", "pso.topology=ring", "pso.patience=5"], signal.SIGTERM),
        (["loss=f1_macro", "pso.warm_up=0.05"], signal.SIGINT),
        (["method=fnn_adam", "adam.batch_size=16"], signal.SIGTERM),
        (["method=pso_kmeans", "pso.iterations=2"], signal.SIGINT),
        (["method=fcm"], signal.SIGTERM),
    ],
)
def test_resumed_run_equals_uninterrupted_run(
    train, load_run, interrupt_training, arguments, signal_number, monkeypatch
):
    monkeypatch.setattr(clustering, "MAX_WORK_PER_STEP", 8)  # One trial per step.
    expected = train(*arguments)
    with interrupt_training(2, signal_number):
        train(*arguments)
    assert load_archive(Path("run1/last.ckpt"))["progress"]["done"] == 2
    main(["resume=run1"])
    resumed = load_run(Path("run1"))
    assert resumed.scores == expected.scores and resumed.read_csv() == expected.read_csv()
    assert not list(Path("outputs").iterdir())


def test_run_resumes_after_trainer_limit(train, load_run):
    with pytest.raises(SystemExit, match="130"):
        train("trainer.max_steps=4")
    main(["resume=run0", "trainer.max_steps=-1"])
    assert load_run(Path("run0")).scores == train().scores


def test_resume_rejects_changed_config_or_data(train, write_plants, interrupt_training):
    write_plants()
    with interrupt_training(2, signal.SIGINT):
        train("dataset.path=plants.csv")
    with pytest.raises(SystemExit, match="seed cannot change"):
        main(["resume=run0", "seed=1"])
    write_plants(edit=lambda table: [[1.5, *table[0][1:]], *table[1:]])
    with pytest.raises(SystemExit, match="the data has changed"):
        main(["resume=run0"])


def test_run_resumes_after_sigkill(train, start_process, load_run):
    process = start_process(*LONG_RUN, "hydra.run.dir=killed")
    expected = train(*LONG_RUN)
    wait_for_file(Path("killed/last.ckpt"), process)
    process.kill()
    process.wait()
    main(["resume=killed"])
    assert load_run(Path("killed")).scores == expected.scores


def test_killed_rank_ends_run_with_resumable_checkpoint(start_process, load_run):
    process = start_process(
        *LONG_RUN, "trainer.devices=2", "trainer.accelerator=cpu", "hydra.run.dir=run"
    )
    wait_for_file(Path("run/last.ckpt"), process)
    os.kill(psutil.Process(process.pid).children()[-1].pid, signal.SIGKILL)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "exited unexpectedly" in output
    assert "Traceback" not in output
    main(["resume=run", "trainer.devices=1"])
    assert load_run(Path("run")).scores["iterations"] == [1500] * 2


def test_full_disk_reports_error_and_preserves_checkpoint(train, start_process, interrupt_training):
    with interrupt_training(2, signal.SIGINT):
        train()
    checkpoint_bytes = Path("run0/last.ckpt").read_bytes()
    size_limits = (len(checkpoint_bytes) // 2,) * 2
    process = start_process(
        "resume=run0", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
    )
    output = process.communicate()[0]
    assert "Error: Cannot write run0/last.ckpt" in output and "Traceback" not in output
    assert Path("run0/last.ckpt").read_bytes() == checkpoint_bytes
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_interrupted_sweep_reports_missing_jobs_and_resumes(
    interrupt_training, load_scores, launcher, capsys
):
    main([*SMALL_SWEEP, "hydra.sweep.dir=reference"])
    with interrupt_training(3):
        main([*SMALL_SWEEP, "hydra.sweep.dir=interrupted"])
    assert "resume=interrupted\n" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="1"):
        report.main(["interrupted"])
    summary_path = Path("interrupted/summary.md")
    assert summary_path.read_text().count("resume=") == 4
    main(["resume=interrupted", f"hydra/launcher={launcher}"])
    for actual, expected in zip(load_scores("interrupted"), load_scores("reference"), strict=True):
        assert actual["accuracy"] == expected["accuracy"]
    assert "resume=" not in summary_path.read_text()


def test_resuming_sweep_with_custom_loss_requires_trust_code(interrupt_training):
    Path("sweep_code.py").write_text("def loss(outputs, target):\n    return outputs.abs().sum()")
    with interrupt_training(3):
        main(["-m", "loss=sweep_code.loss", *SMALL_RUN, "hydra.sweep.dir=sweep"])
    with pytest.raises(SystemExit, match=r"sweep_code\.loss.*trust_code=true"):
        main(["resume=sweep"])
    main(["resume=sweep", "trust_code=true"])
    assert len(list(Path("sweep").rglob("results.json"))) == 1
