import csv
import subprocess
import sys

import numpy as np
import pytest

from swarmfit.cli.report import main
from swarmfit.report import Sweep, write_sweep
from swarmfit.storage.results import save_failure


def read_summary_csv(directory):
    with (directory / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("run_fields", "expected_labels"),
    [
        ([{}, {"method": "fcm"}], ["fnn_pso", "fcm"]),
        ([{}, {}], ["fnn_pso #1", "fnn_pso #2"]),
        ([{}, {"seed": 1}], ["fnn_pso seed=0", "fnn_pso seed=1"]),
        ([{}, {"protocol": "paper"}], ["fnn_pso protocol=default", "fnn_pso protocol=paper"]),
        (
            [
                {"overrides": ["trials=6", f"+pso.inertia={inertia}"]}
                for inertia in ("0.5", "[0.7,0.9]")
            ],
            ["fnn_pso pso.inertia=0.5", "fnn_pso pso.inertia=[0.7,0.9]"],
        ),
        (
            [{"overrides": [f"pso.social={social}"]} for social in (2 / 3, 0.12345)],
            ["fnn_pso pso.social=0.6667", "fnn_pso pso.social=0.12345"],
        ),
        (
            [
                {"overrides": ["report=false", "scale=none"], "config": {"scale": "none"}},
                {"overrides": ["seed=1"], "config": {"scale": "none"}},
            ],
            ["fnn_pso", "fnn_pso seed=1"],
        ),
        (
            [
                {"config": {"model": {"hidden": [count]}, "trainer": {"devices": count}}}
                for count in (1, 2)
            ],
            ["fnn_pso model.hidden=[1]", "fnn_pso model.hidden=[2]"],
        ),
        (
            [
                {"overrides": [f"trainer.devices={count}", f"hydra.run.dir={count}"]}
                for count in (1, 2)
            ],
            ["fnn_pso trainer.devices=1", "fnn_pso trainer.devices=2"],
        ),
        (
            [
                {"dataset": name, "overrides": [f"dataset.path={name}"], "config": {"pso": name}}
                for name in "ab"
            ],
            ["fnn_pso", "fnn_pso"],
        ),
    ],
)
def test_run_labels_contain_differing_config_values(
    tmp_path, make_run, run_fields, expected_labels
):
    for index, fields in enumerate(run_fields):
        make_run(tmp_path / str(index), **fields)
    write_sweep(tmp_path, write_html=False)
    assert [row["run"] for row in read_summary_csv(tmp_path)] == expected_labels


def test_summary_files_contain_scores_of_each_run(tmp_path, make_run):
    for job, values in [(10, [0.5, 0.7]), (2, [0.8, 0.9])]:
        overrides = [f"pso.social={job}"]
        make_run(
            tmp_path / str(job), trial_count=2, metrics={"accuracy": values}, overrides=overrides
        )
    write_sweep(tmp_path, write_html=False)
    first, second = read_summary_csv(tmp_path)
    assert (first["pso.social"], first["scored_on"]) == ("2", "held-out rows")
    assert second["folder"] == "10"
    assert float(first["accuracy_mean"]) == pytest.approx(0.85)
    assert float(second["accuracy_std"]) == pytest.approx(np.std([0.5, 0.7], ddof=1))
    markdown = (tmp_path / "summary.md").read_text("utf-8")
    assert "| iris | MLP (PSO) pso.social=2 | 2 | 85.0 ± 7.1% | 1.50 |" in markdown
    latex = (tmp_path / "summary.tex").read_text("utf-8")
    assert r"iris & MLP (PSO) pso.social=10 & 2 & 60.0 $\pm$ 14.1\% & 1.50 \\" in latex
    assert not (tmp_path / "report.html").exists()
    assert not (tmp_path / "figures").exists()


def test_load_finds_nested_and_symlinked_runs_once(tmp_path, make_run):
    root = tmp_path / "outputs"
    make_run(root / "a" / "b" / "0")
    make_run(tmp_path / "external", "kmeans")
    (root / "linked").symlink_to(tmp_path / "external")
    (root / "latest").symlink_to(root / "a")
    (root / "loop").symlink_to(root)
    assert [run.label for run in Sweep.load(root).runs] == ["fnn_pso", "kmeans"]


def test_report_lists_failures_and_finished_runs(tmp_path, make_run, capsys):
    for job in ("0", "3", "4", "5"):
        make_run(tmp_path / job)
    save_failure(tmp_path / "0", [], "An earlier attempt, since resumed")
    for job in ("1", "2", "6"):
        (tmp_path / job / ".hydra").mkdir(parents=True)
    save_failure(tmp_path / "1", ["trials=0"], "trials must be 1 or more")
    (tmp_path / "2/.hydra/overrides.yaml").write_text("- dataset=sonar\n")
    (tmp_path / "3/results.json").write_text('{"format": 1, "data')
    (tmp_path / "4/details.npz").write_bytes(b"PK")
    (tmp_path / "5/results.json").write_text('{"format": 99}')
    (tmp_path / "6/failure.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"^1$"):
        main([str(tmp_path)])

    causes = ["1 or more", "was interrupted", "results.json", "details.npz", "Upgrade", "record is"]
    for failure, cause in zip(Sweep.load(tmp_path).failures, causes, strict=True):
        assert cause in failure.cause
    assert [row["folder"] for row in read_summary_csv(tmp_path)] == ["0"]
    file_texts = [(tmp_path / name).read_text("utf-8") for name in ("report.html", "summary.md")]
    for text in [capsys.readouterr().out, *file_texts]:
        assert "trials must be 1 or more" in text
        assert "dataset=sonar" in text


def test_report_is_written_when_all_jobs_failed(tmp_path):
    (tmp_path / "0").mkdir()
    save_failure(tmp_path / "0", [], "No such file")
    assert write_sweep(tmp_path).runs == []
    assert "No such file" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "is not a directory"), (".", "contains no runs")]
)
def test_cli_rejects_directory_without_runs(tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / name)])
    assert list(tmp_path.iterdir()) == []


def test_cli_reports_write_error(tmp_path, make_run):
    make_run(tmp_path / "run")
    (tmp_path / "run/figures").touch()
    with pytest.raises(SystemExit, match=r"Cannot write .*figures"):
        main([str(tmp_path / "run")])


def test_cli_rebuilds_report_without_importing_training_libraries(tmp_path, make_run):
    make_run(tmp_path / "run", trial_count=2, metrics={"accuracy": [0.8, 0.9]})
    program = (
        "import sys; from swarmfit.cli.report import main; main();"
        "assert not {'torch', 'pytorch_lightning', 'hydra'} & set(sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "run"], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    assert "85.0 ± 7.1%" in process.stdout
    assert process.stdout.endswith(f"{tmp_path / 'run/report.html'}\n")
