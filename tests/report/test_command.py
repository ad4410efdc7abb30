import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmfit.cli.overrides import normalize_overrides
from swarmfit.report.command import format_command
from swarmfit.storage.overrides import unquote_override


def format_reproduction_command(arguments):
    return format_command(map(unquote_override, normalize_overrides(arguments)))


@pytest.mark.parametrize(
    "command_line",
    [
        "dataset.path=telco.csv dataset.target=Churn trials=3",
        "dataset.path=größe.csv dataset.delimiter=';' dataset.decimal=,",
        "dataset.path='my plants (1).csv' dataset.drop='[soil type,0]' trainer.devices=2",
        """dataset.path="Bob's.csv" dataset.target="'2020'" split.group=null""",
        r"dataset.path='data\${x}.csv'",
    ],
)
def test_command_equals_original_command_line(command_line):
    assert (
        format_reproduction_command(shlex.split(command_line)) == f"swarmfit-train {command_line}"
    )


@given(
    st.sampled_from(["dataset.test_path", "dataset.target", "dataset.drop"]),
    st.lists(st.sampled_from([*"a1 ,'\"\\[]é", "${", "null"]), max_size=6).map("".join),
)
def test_command_round_trips_hydra_overrides(key, value):
    arguments = [f"{key}={value}"]
    if not set(value[:1]) & set("'\"") and not (key == "dataset.drop" and set(value) & set("'\"")):
        parsed_arguments = shlex.split(format_reproduction_command(arguments))[1:]
        assert normalize_overrides(parsed_arguments) == normalize_overrides(arguments)
