"""The last steps of a `tune=` search: a baseline run, and a config file for `conf/dataset/`."""

from pathlib import Path

import yaml

from swarmfit import atomic_io, report
from swarmfit.cli.overrides import drop_overrides, format_sweep_directory_override
from swarmfit.config.run import get_default_config
from swarmfit.errors import InputError
from swarmfit.runs.config import escape_interpolations, get_search_path
from swarmfit.storage.results import RESULTS_FILE, Results, compute_mean_and_std

BASELINE_DIRECTORY = "present"


def build_baseline_arguments(arguments: list[str], sweep_directory: Path) -> list[str]:
    """Return arguments that evaluate the dataset's current parameters on the search's split."""
    searched_prefixes = [f"{key}=" for key in _load_searched_keys(sweep_directory)]
    best_results = _load_candidates(sweep_directory)[0][1]
    return [
        *drop_overrides(
            arguments, "tune=", "method=", "baselines=", "hydra.sweeper", *searched_prefixes
        ),
        "-m",
        f"method={best_results.method}",
        f"split.validation={best_results.config['split']['validation']}",
        "report=false",
        "baselines=false",
        format_sweep_directory_override(sweep_directory / BASELINE_DIRECTORY),
        f"hydra.sweep.subdir={BASELINE_DIRECTORY}",
    ]


def write_tuned_config(sweep_directory: Path, section_name: str) -> None:
    """Write and print the dataset's YAML, with the parameters of the lowest validation loss.

    Args:
        section_name: The tuned config section, `pso` or `adam`.

    Raises:
        InputError: After writing the file, if any candidate failed.
    """
    failures = report.write_sweep(sweep_directory, write_html=False).failures
    candidates = _load_candidates(sweep_directory)
    best_results = candidates[0][1]
    parameters = _get_tuned_parameters(
        best_results, section_name, _load_searched_keys(sweep_directory)
    )

    dataset_config = _build_dataset_config(best_results)
    presets = dataset_config.setdefault(section_name, {})
    presets[best_results.protocol] = (presets.get(best_results.protocol) or {}) | parameters
    # Fix the split: any other test set would contain rows that the search used.
    split = best_results.config["split"]
    seed = best_results.seed if split["seed"] is None else split["seed"]
    dataset_config["split"] = {"shared": True, "seed": seed} | {
        key: _escape_value(split[key]) for key in ("test", "stratify", "group", "time")
    }
    text = yaml.safe_dump(
        dataset_config, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    atomic_io.write_file(path := sweep_directory / f"{best_results.dataset}.yaml", text)

    baseline_text = "".join(
        f", {_get_validation_loss(results):.4f} before tuning"
        for run_directory, results in candidates
        if run_directory.name == BASELINE_DIRECTORY
    )
    print(
        f"Validation loss: {_get_validation_loss(best_results):.4f} for the best of "
        f"{len(candidates)} candidates{baseline_text}"
    )
    print(f"\n{text}\nCopy {path} into conf/dataset/")
    if failures:
        raise InputError(
            f"{len(failures)} of the candidates failed; the first error: {failures[0].cause}"
        )


def _load_searched_keys(sweep_directory: Path) -> list[str]:
    path = sweep_directory / "optimization_results.yaml"
    return list(yaml.safe_load(path.read_bytes())["best_params"])


def _get_validation_loss(results: Results) -> float:
    return compute_mean_and_std(results.metrics["validation_loss"])[0]


def _load_candidates(sweep_directory: Path) -> list[tuple[Path, Results]]:
    """Return the run directory and results of each finished candidate, by validation loss."""
    paths = sorted(sweep_directory.rglob(RESULTS_FILE))
    candidates = [(path.parent, Results.load(path.parent)) for path in paths]
    if not candidates:
        failures = report.write_sweep(sweep_directory, write_html=False).failures
        raise InputError(failures[0].cause if failures else "No candidate finished")
    return sorted(candidates, key=lambda candidate: _get_validation_loss(candidate[1]))


def _get_tuned_parameters(results: Results, section_name: str, searched_keys: list[str]) -> dict:
    """Return the section's searched and overridden values, with floats rounded to four digits."""
    overridden_keys = [override.split("=")[0] for override in results.overrides]
    keys, prefix = ["pso.topology", *searched_keys, *overridden_keys], f"{section_name}."
    names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    parameters = {name: results.config[section_name][name] for name in names}
    return {
        name: float(f"{value:.4g}") if type(value) is float else value
        for name, value in parameters.items()
    }


def _escape_value(value: object) -> object:
    """Escape the interpolations in a string, or in the strings of a list."""
    if isinstance(value, list):
        return [*map(_escape_value, value)]
    return escape_interpolations(value) if isinstance(value, str) else value


def _build_dataset_config(results: Results) -> dict:
    """Return the dataset's existing YAML, if any, updated with the run's non-default options."""
    default_options = get_default_config()["dataset"]
    options = {
        key: _escape_value(value)
        for key, value in results.config["dataset"].items()
        if value != default_options.get(key)
    }
    paths = (directory / "dataset" / f"{results.dataset}.yaml" for directory in get_search_path())
    file_config: dict = next(
        (yaml.safe_load(path.read_bytes()) for path in paths if path.exists()), {}
    )
    is_same_dataset = file_config.get("built_in") == options.get("built_in")
    return file_config | options if is_same_dataset else options
