"""The typed config: its validation, and its defaults in Hydra."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from swarmfit import InputError
from swarmfit.cli.compose import compose_config
from swarmfit.config.run import RunConfig, get_default_config
from swarmfit.runs.config import list_config_keys

ROOT = Path(__file__).parents[2]


def compose(*overrides):
    return RunConfig.from_dict(compose_config(list(overrides), False)[0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trials=0", "trials must be an integer >= 1; got 0"),
        ("trials=true", "trials must be an integer >= 1; got True"),
        ("seed=null", "seed must be an integer >= 0; got None"),
        ("report=yes", "report must be true or false; got 'yes'"),
        ("clusters=2.5", "clusters must be auto or an integer >= 1; got 2.5"),
        ("split.test=1", "split.test must be a finite number > 0 and < 1; got 1"),
        ("dataset.skip=-1", "dataset.skip must be an integer >= 0; got -1"),
        ("pso.inertia=[1,2,3]", "pso.inertia must be a range [low,high]; got [1, 2, 3]"),
        ("pso.clamp=[-1,1]", "pso.clamp must be one number for both directions: 1; got [-1, 1]"),
        ("adam.penalty=-1", "adam.penalty must be auto or a finite number >= 0; got -1"),
        (
            "clustering.metric=cosin",
            "clustering.metric must be one of euclidean, cosine; got 'cosin'. Did you mean cosine?",
        ),
    ],
)
def test_error_names_the_key_the_expected_values_and_the_value(override, message):
    with pytest.raises(InputError) as error:
        compose(override)
    assert str(error.value) == message


def test_composed_defaults_equal_the_dataclass_defaults():
    config, default = compose(), RunConfig()
    assert (config.trials, config.scale, config.split) == (10, "robust", default.split)
    assert config.pso == config.adam == {}


def test_dataset_sets_only_the_split_keys_that_are_read():
    assert compose("+dataset.split.test=0.1").split.test == 0.1
    with pytest.raises(InputError, match=r"A key of dataset\.split must be one of test, "):
        compose("+dataset.split.folds=5")


def test_reference_describes_every_key():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    sections = {name for name, value in get_default_config().items() if isinstance(value, dict)}
    keys = set(list_config_keys()) - sections - {"dataset.built_in"}
    names = {name.split(".")[-1] for name in re.findall(r"`([\w.]+)`", reference)}
    assert sorted(key for key in keys if key.split(".")[-1] not in names) == []


def test_invalid_value_is_reported_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "pso.particles=1"]
    output = subprocess.run(command, capture_output=True, text=True).stderr
    assert "Error: pso.particles must be an integer >= 2; got 1" in output
    assert " torch\n" not in output
