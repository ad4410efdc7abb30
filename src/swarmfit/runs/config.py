"""Locating the config files, and resolving Hydra's composed config to primitive values."""

import re
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from swarmfit.config.run import OVERRIDE_SECTIONS, RunConfig, get_default_config
from swarmfit.config.split import DATASET_SPLIT_KEYS
from swarmfit.errors import InputError, format_suggestion, require_choice
from swarmfit.import_policy import TRUSTED_TARGETS

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has `conf/` inside the package, and a checkout has it at the repository root.
CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parents[1] / "conf"

# The node has no OmegaConf types, which lack unions such as `int | "auto"`. `RunConfig` validates.
ConfigStore.instance().store("base_config", get_default_config())


def _derive_dataset_name(path: object, import_path: str | None = None) -> str:
    """Return the stem of the file `path`, or else the last name in `import_path`."""
    return Path(str(path or "")).name.split(".")[0] or (import_path or "file").rpartition(".")[2]


OmegaConf.register_new_resolver("stem", _derive_dataset_name, replace=True)
# Hydra parses the output directory's name again, where `${` would start an interpolation.
OmegaConf.register_new_resolver(
    "as_folder", lambda name: str(name).replace("${", "_"), replace=True
)


def escape_interpolations(text: str) -> str:
    """Escape each `${` in `text`, so that OmegaConf reads it literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def get_search_path(use_working_directory: bool = True) -> list[Path]:
    """Return the config directories by precedence: `./conf`, if it exists, and `CONFIG_DIRECTORY`.

    A `./conf` that has a `config.yaml` may belong to another program, so it comes last.
    """
    local_directory = Path("conf").resolve()
    is_separate = local_directory.is_dir() and local_directory != CONFIG_DIRECTORY.resolve()
    if not (use_working_directory and is_separate):
        return [CONFIG_DIRECTORY]
    if (local_directory / "config.yaml").exists():
        return [CONFIG_DIRECTORY, local_directory]
    return [local_directory, CONFIG_DIRECTORY]


def list_config_keys() -> list[str]:
    """Return the config groups, the top-level keys, and the dotted keys of each section."""
    config = get_default_config()
    sections = {name: value for name, value in config.items() if isinstance(value, dict)}
    section_keys = (f"{name}.{key}" for name, keys in sections.items() for key in keys)
    return ["method", "protocol", "tune", *config, *section_keys]


def format_unknown_key(unknown_key: str) -> str:
    """Return a message that lists the keys of the same section, and suggests a similar key."""
    keys = list_config_keys()
    section_name, _, name = unknown_key.rpartition(".")
    sibling_keys = [key for key in keys if key.rpartition(".")[0] == section_name]
    sibling_keys = sibling_keys or [key for key in keys if "." not in key]
    if same_name_keys := [key for key in keys if key.endswith(f".{name}")]:
        suggestion = f". Did you mean {' or '.join(same_name_keys)}?"
    else:
        suggestion = format_suggestion(unknown_key, keys)
    return f"Unknown key {unknown_key}; expected one of {', '.join(sibling_keys)}{suggestion}"


def resolve_config(cfg: DictConfig) -> dict[str, Any]:
    """Return `cfg` as primitive values, with interpolations and presets applied.

    In `OVERRIDE_SECTIONS`, an `auto` value takes the method's preset. Without a preset, its key is
    dropped, so that the code's default applies. Later presets override earlier ones: for networks,
    the dataset's overrides the protocol's.
    """
    config: Any = OmegaConf.to_container(cfg, resolve=True)
    presets = [preset or {} for preset in config["method"].pop("presets", [])]
    for name in OVERRIDE_SECTIONS:
        layers = [*(preset.get(name) or {} for preset in presets), config[name]]
        config[name] = {
            key: value for layer in layers for key, value in layer.items() if value != "auto"
        }
    config["method"].pop("paper", None)
    _check_accepted_keys(config, config["method"].pop("accepts", {}))
    if config["scale"] == "auto":  # Centering and scaling would change cosine distances.
        is_network = config["method"]["name"].startswith("fnn")
        is_cosine = config["clustering"].get("metric") == "cosine"
        config["scale"] = "none" if is_cosine and not is_network else "robust"

    dataset = config["dataset"]
    _check_unknown_keys(config, str(OmegaConf.to_container(cfg)))
    for name in ("pso", "adam", "split"):
        dataset.pop(name, None)
    for key in ("path", "test_path"):  # A run may be resumed from another working directory.
        if dataset[key] is not None:
            dataset[key] = str(Path(str(dataset[key])).expanduser().absolute())
    if not any(dataset.get(key) for key in ("path", "built_in", "_target_", "in_memory")):
        raise InputError(f"dataset={dataset['name']} requires a table: add dataset.path=FILE")
    RunConfig.from_dict(config)  # An invalid value is reported before torch is imported.
    return config


def _check_unknown_keys(config: dict[str, Any], unresolved_text: str) -> None:
    """Raise for a key that neither swarmfit nor an interpolation in `unresolved_text` reads."""
    dataset = config["dataset"]
    for key in dataset.get("split", ()):
        require_choice("A key of dataset.split", key, DATASET_SPLIT_KEYS)
    keys = [*config, *(f"split.{key}" for key in config["split"])]
    if not dataset.get("_target_"):
        keys += [f"dataset.{key}" for key in dataset.keys() - {"in_memory", "pso", "adam", "split"}]
    if config["method"]["_target_"] in TRUSTED_TARGETS:  # A user's task may read other keys.
        keys += [f"{name}.{key}" for name in OVERRIDE_SECTIONS for key in config[name]]
    known_keys = list_config_keys()
    for key in keys:
        if key not in known_keys and not re.search(rf"[{{:]{re.escape(key)}\b", unresolved_text):
            raise InputError(format_unknown_key(key))


def _check_accepted_keys(config: dict[str, Any], accepted_keys: dict[str, list[str]]) -> None:
    """Raise if `config` sets a key that the method does not accept, in a section that it reads."""
    for name, keys in accepted_keys.items():
        if rejected_keys := [f"{name}.{key}" for key in config[name] if key not in keys]:
            raise InputError(
                f"method={config['method']['name']} does not use {', '.join(rejected_keys)}. "
                f"Its {name} keys are {', '.join(keys)}"
            )
