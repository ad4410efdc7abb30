"""User files are never overwritten, and stored runs import no code without `trust_code`."""

import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

import swarmfit
from swarmfit.cli import predict, report
from swarmfit.cli.train import main
from swarmfit.errors import InputError
from swarmfit.storage.results import Results
from swarmfit.storage.run_directory import RunManifest, create_output_directory
from swarmfit.storage.serialization import load_archive

STORED_RUNS = Path(__file__).parents[1] / "runs" / "stored"
SMALL_RUN = ["trials=2", "pso.iterations=10", "baselines=false"]
PAYLOAD_SOURCE = "open('imported', 'w').close()\n"


@pytest.mark.parametrize(
    "file_name", ["predictions.csv", "last.ckpt", "figures/accuracy.svg", "projector_config.pbtxt"]
)
def test_run_does_not_overwrite_user_file(file_name, write_plants):
    (user_path := Path("project", file_name)).parent.mkdir(parents=True)
    write_plants(user_path)
    original_bytes = user_path.read_bytes()
    with pytest.raises(SystemExit, match=f"{file_name} was not written by swarmfit"):
        main([f"dataset.path={user_path}", "hydra.run.dir=project", *SMALL_RUN])
    contents = [path.read_bytes() for path in Path("project").rglob("*") if path.is_file()]
    assert contents == [original_bytes]


def test_run_does_not_overwrite_existing_run(train):
    original_seed = train().results["seed"]
    with pytest.raises(SystemExit, match="already contains a run"):
        main(["seed=1", "hydra.run.dir=run0"])
    assert "seed: 0" in Path("run0/.hydra/config.yaml").read_text()
    assert Results.load(Path("run0")).seed == original_seed


def test_concurrent_runs_get_distinct_directories():
    def create_directory(_):
        return create_output_directory(Path("run"), RunManifest({}, []).save, auto_increment=True)

    with ThreadPoolExecutor(8) as executor:
        assert len(set(executor.map(create_directory, range(8)))) == 8


def test_unwritable_run_directory_reports_error():
    Path("file").touch()
    with pytest.raises(SystemExit, match=r"^Error: .*file/run"):
        main(["hydra.run.dir=file/run"])


def test_run_directory_may_contain_input_table(write_plants):
    write_plants()
    main(["dataset.path=plants.csv", "hydra.run.dir=.", *SMALL_RUN])
    assert Path("report.html").exists()


def test_report_overwrites_only_unmodified_managed_files(train):
    shutil.copytree(train().directory, "paper/run")
    Path("paper/summary.tex").write_text("user content")
    with pytest.raises(SystemExit, match=r"summary\.tex was not written by swarmfit"):
        report.main(["paper"])
    assert sorted(path.name for path in Path("paper").iterdir()) == ["run", "summary.tex"]
    Path("paper/summary.tex").rename("backup.tex")
    for _ in range(2):
        report.main(["paper"])
    Path("paper/summary.md").write_text("edited")
    with pytest.raises(SystemExit, match="was modified later"):
        report.main(["paper"])
    assert Path("paper/summary.md").read_text() == "edited"


def test_report_overwrites_format_1_report():
    shutil.copytree(STORED_RUNS / "networks", "run")
    Path("run/report.html").write_text("written by 0.1.0")
    report.main(["run"])
    assert "versicolor" in Path("run/report.html").read_text()


def test_predict_output_behaves_like_shell_redirection(train, write_plants):
    write_plants()
    run_directory = train("dataset.path=plants.csv").directory
    model_path = run_directory / "model.pt"

    def write_predictions(output_path):
        predict.main([str(run_directory), "plants.csv", "-o", str(output_path)])

    Path("model_link").symlink_to(model_path)
    for protected_path in (model_path, "model_link", run_directory / "last.ckpt", "plants.csv"):
        with pytest.raises(SystemExit, match="would be overwritten"):
            write_predictions(protected_path)
    (private_path := Path("private.csv")).touch(0o600)
    (link_path := Path("output_link")).symlink_to(private_path)
    write_predictions(link_path)
    assert link_path.is_symlink() and stat.S_IMODE(private_path.stat().st_mode) == 0o600
    os.mkfifo(pipe_path := Path("pipe"))
    with ThreadPoolExecutor() as executor:
        future = executor.submit(pipe_path.read_text)
        write_predictions(pipe_path)
    assert future.result() == private_path.read_text() and pipe_path.is_fifo()


@pytest.mark.parametrize("import_path", ["payload.Net", "swarmfit.models.torch.nn.Identity"])
def test_stored_model_imports_code_only_with_trust_code(train, import_path, monkeypatch):
    monkeypatch.chdir(train().directory)
    Path("payload.py").write_text(PAYLOAD_SOURCE)
    Path("new.csv").write_text("5,3,1,0.2\n")
    content = load_archive(Path("model.pt"))
    torch.save(content | {"model": {"_target_": import_path}}, "model.pt")
    with pytest.raises(SystemExit, match=f"_target_='{import_path}'.*--trust-code"):
        predict.main([".", "new.csv"])
    with pytest.raises(InputError, match="trust_code=True"):
        swarmfit.load(".")
    assert not Path("imported").exists()
    with pytest.raises(SystemExit, match="_target_"):
        predict.main([".", "new.csv", "--trust-code"])
    was_imported = sys.modules.pop("payload", None) is not None
    assert Path("imported").exists() == was_imported == import_path.startswith("payload")


@pytest.mark.parametrize("key", ["model", "method", "loss", "pso"])
def test_resumed_run_imports_code_only_with_trust_code(train, key, monkeypatch):
    monkeypatch.chdir(train().directory)
    Path("results.json").unlink()
    Path("payload.py").write_text(PAYLOAD_SOURCE)
    Path("conf/dataset").mkdir(parents=True)
    callback_yaml = "# @package _global_\nhydra: {callbacks: {a: {_target_: payload.Target}}}"
    Path("conf/dataset/iris.yaml").write_text(callback_yaml)
    manifest = yaml.safe_load((manifest_path := Path(".hydra/run.yaml")).read_text())
    config = manifest["config"]
    if key == "loss":
        config[key] = "payload.Target"
    else:
        config[key]["rule" if key == "pso" else "_target_"] = "payload.Target"
    manifest_path.write_text(yaml.safe_dump(manifest))
    with pytest.raises(SystemExit, match=rf"{key}\S*='payload\.Target'.*trust_code=true"):
        main(["resume=."])
    assert not Path("imported").exists()
    shutil.rmtree("conf")
    with pytest.raises(SystemExit, match="cannot import"):
        main(["resume=.", "trust_code=true"])
    assert Path("imported").exists() and sys.modules.pop("payload")


def test_run_does_not_load_checkpoint_of_other_run(train, monkeypatch):
    first_run, other_run = train(), train("seed=1")
    shutil.copy(other_run.directory / "last.ckpt", "hpc_ckpt_1.ckpt")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert train().scores == first_run.scores
    shutil.copy(other_run.directory / "last.ckpt", first_run.directory)
    (first_run.directory / "results.json").unlink()
    with pytest.raises(SystemExit, match="not written by this run"):
        main([f"resume={first_run.directory}"])


def test_resume_reports_corrupt_model_and_regenerates_missing_model(train):
    model_path = train().directory / "model.pt"
    expected_weights = swarmfit.load(model_path).ensemble.weights
    model_path.write_bytes(model_path.read_bytes()[:-99])
    with pytest.raises(SystemExit, match=r"model\.pt is missing or corrupt.*regenerates it"):
        main([f"resume={model_path.parent}"])
    model_path.unlink()
    main([f"resume={model_path.parent}"])
    assert swarmfit.load(model_path).ensemble.weights.equal(expected_weights)


def test_reports_contain_no_local_directory_names(write_plants, tmp_path):
    write_plants(table_path := tmp_path / "my plants.csv")
    path_override = f"dataset.path={table_path},{tmp_path}/missing.csv"
    with pytest.raises(SystemExit, match="1"):
        main(["-m", path_override, *SMALL_RUN, "hydra.sweep.dir=sweep"])
    paths = [*Path("sweep").rglob("report.html"), *Path("sweep").glob("summary.*")]
    assert len(paths) == 5 and not any(tmp_path.name in path.read_text() for path in paths)
    assert all("my plants" in path.read_text() for path in paths)


@pytest.mark.parametrize("name", ["cost${x", "${oc.env:HOME}", "a\\${b}"])
@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_interpolation_syntax_in_names_is_literal(write_plants, name, flags):
    write_plants(path := Path(f"{name}.csv"))
    path.write_text(path.read_text().replace("species", name).replace("soil", f"{name} 2"))
    overrides = [f"dataset.path={path}", f"dataset.target={name}", f"dataset.drop=[{name} 2]"]
    main([*flags, *overrides, *SMALL_RUN])
    (results_path,) = Path("outputs").rglob("results.json")
    results = json.loads(results_path.read_text())
    assert (results["target"], results["features"]) == (name, 2)
