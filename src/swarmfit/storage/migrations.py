"""Migrations from earlier storage formats to the current one. A migrated run behaves as before."""

from typing import Any

from swarmfit.import_policy import is_import_path


def migrate_config(config: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the config with which a run of `format_version` resumes as it started."""
    if format_version == 1:
        config = _migrate_config_from_format_1(config)
    if format_version <= 2 and "log_target" not in config["method"].get("ignores", []):
        # These networks replace outliers, and select a log target instead of the Poisson loss.
        for key, default in ("scale", "robust"), ("log_target", "auto"):
            if config[key] == default:
                config[key] = f"{default}_format_2"
    if format_version <= 2 and not config["dataset"]["built_in"]:
        config["dataset"]["format_2_inference"] = True  # The run keeps its split.
    return config


def migrate_model_from_format_2(content: dict[str, Any]) -> None:
    """Update a model's `content` in place. Format 2 replaces outliers instead of compressing."""
    content["outliers"] = "replace"
    if (fill := content["state"].get("target.fill")) is not None:
        for name in "min_excess", "max_excess":
            content["state"][f"target.{name}"] = fill.new_zeros(fill.shape)


def migrate_state_from_format_1(state: dict[str, Any]) -> None:
    """Add infinite outlier bounds, in place, to the `state` of a model or a clustering checkpoint.

    Format 1 has neither outlier bounds nor a log-scaled target.
    """
    for name in ("inputs", "target"):
        if (fill := state.get(f"{name}.fill")) is not None:
            infinity = fill.new_full(fill.shape, float("inf"))
            state |= {f"{name}.low": -infinity, f"{name}.high": infinity}
    if "target.high" in state:
        state["target.ceiling"] = state["target.high"]


def _migrate_config_from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has only random splits, no log target and no baselines, and always fine-tunes."""
    config["split"] |= {"group": None, "time": None, "folds": None}
    pso_config = config["pso"]
    pso_config["decision"] = "likeliest"
    if (
        pso_config.get("warm_up")
        and not pso_config["penalty"]
        and not is_import_path(config["loss"])
    ):
        pso_config["penalty"] = 0.5  # The warm-up used this penalty regardless of the setting.
    return config | {"log_target": False, "baselines": False, "trust_code": False}
