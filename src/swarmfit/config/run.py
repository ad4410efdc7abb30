"""The whole config of a run. docs/reference.md describes every key."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal, Self

from swarmfit.config.dataset import INTERNAL_DATASET_KEYS, DatasetConfig, TaskKind
from swarmfit.config.methods import AdamConfig, ClusteringConfig, PSOConfig
from swarmfit.config.split import DATASET_SPLIT_KEYS, Split
from swarmfit.config.validation import (
    Auto,
    Count,
    NonNegativeInteger,
    NonNegativeNumber,
    PositiveNumber,
    ValidatedConfig,
)
from swarmfit.errors import (
    InputError,
    prefix_error_keys,
    require_choice,
    require_count,
    require_flag,
)

type Section = dict[str, Any]

DEFAULT_MODEL = {"_target_": "swarmfit.models.FeedForward", "hidden": (20,), "activation": "relu"}
DEFAULT_TRAINER = {"accelerator": "auto", "devices": 1, "num_nodes": 1}
MAX_TRIAL_COUNT = 10_000
SCALES = ("robust", "standard", "global", "minmax", "none")
# The values of `scale` and `log_target` with which a run of format 2 resumes.
FORMAT_2_ROBUST, FORMAT_2_AUTO = "robust_format_2", "auto_format_2"

# The defaults of these sections depend on the method, the protocol and the table. So each holds
# only the values that are set, and a task passes them to the section's class with its defaults.
OVERRIDE_SECTIONS = {"pso": PSOConfig, "adam": AdamConfig, "clustering": ClusteringConfig}


def require_scale(key: str, scale: str) -> None:
    """Raise `InputError` unless `scale` names a way to scale features."""
    if scale != FORMAT_2_ROBUST:
        require_choice(key, scale, SCALES)


def _require_log_target(key: str, value: object) -> None:
    if value != FORMAT_2_AUTO:
        require_flag(key, value, auto=True)


def _require_trial_count(key: str, trial_count: int) -> None:
    require_count(key, trial_count)
    if trial_count > MAX_TRIAL_COUNT:
        raise InputError(f"{key} must be at most {MAX_TRIAL_COUNT:,}; got {trial_count:,}")


def _require_overrides(key: str, section: Section) -> None:
    with prefix_error_keys(key):
        OVERRIDE_SECTIONS[key](**_select_fields(OVERRIDE_SECTIONS[key], section))


def _require_mapping(key: str, section: object) -> None:
    if not isinstance(section or {}, dict):
        raise InputError(f"{key} must be a mapping from names to classes; got {section!r}")


def _select_fields(config_class: Any, values: Section) -> Section:
    return {item.name: values[item.name] for item in fields(config_class) if item.name in values}


Overrides = Annotated[Section, _require_overrides]
NamedSpecs = Annotated[Section, _require_mapping]  # Each value has a `_target_` and its arguments.


@dataclass(frozen=True)
class RunConfig(ValidatedConfig):
    """A resolved config. The sections that are arguments of a class are dictionaries."""

    method: Section = field(default_factory=dict)
    trials: Annotated[int, _require_trial_count] = 10
    seed: NonNegativeInteger = 0
    scale: Annotated[str, require_scale] = "robust"
    squash: PositiveNumber | None = 3
    log_target: Annotated[bool | str, _require_log_target] = "auto"
    task: TaskKind = "auto"
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    split: Split = field(default_factory=Split)

    model: Section = field(default_factory=DEFAULT_MODEL.copy)
    loss: Any = "auto"
    class_weight: Literal["balanced"] | None = None
    baselines: bool = True
    metrics: NamedSpecs = field(default_factory=dict)
    estimator: Section = field(default_factory=lambda: {"_target_": None})
    pso: Overrides = field(default_factory=dict)
    adam: Overrides = field(default_factory=dict)
    clusters: Count | Auto | None = None
    clustering: Overrides = field(default_factory=dict)

    trainer: Section = field(default_factory=DEFAULT_TRAINER.copy)
    compile: bool = False
    callbacks: NamedSpecs = field(default_factory=dict)
    logger: NamedSpecs = field(default_factory=dict)
    report: bool = True
    checkpoint_seconds: NonNegativeNumber = 30
    resume: str | None = None
    trust_code: bool = False

    @classmethod
    def from_dict(cls, config: Section) -> Self:
        """Create it from a composed or stored config. A key for interpolations is ignored."""
        sections: Section = {
            "dataset": DatasetConfig.from_dict(config["dataset"]),
            "split": Split(**_select_fields(Split, config["split"])),
        }
        return cls(**_select_fields(cls, config) | sections)


def get_default_config() -> Section:
    """Return the config before composition, with `auto` for each default that a run resolves."""
    config = json.loads(json.dumps(asdict(RunConfig())))  # Tuples become lists.
    del config["method"]
    for key in INTERNAL_DATASET_KEYS:
        del config["dataset"][key]
    config["dataset"]["name"] = "${hydra:runtime.choices.dataset}"
    for key in DATASET_SPLIT_KEYS:
        default = json.dumps(config["split"][key])
        config["split"][key] = f"${{oc.select:dataset.split.{key},{default}}}"
    return config | {
        "scale": "auto",
        "pso": dict.fromkeys(asdict(PSOConfig()), "auto"),
        "adam": dict.fromkeys(asdict(AdamConfig()), "auto"),
        "clustering": asdict(ClusteringConfig()),
    }
