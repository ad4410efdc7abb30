"""A column whose missing cells reveal the target is reported."""

import numpy as np
import pandas as pd
import pytest

from swarmfit.data.target_leakage import find_leaking_columns

RNG = np.random.default_rng(0)
LABELS, CONTINUOUS = RNG.integers(3, size=300), RNG.normal(size=300)
UNIFORM, CATEGORICAL = RNG.random(300), RNG.choice(["price", "moved"], 300)


@pytest.mark.parametrize("values", [UNIFORM, CATEGORICAL])
@pytest.mark.parametrize(
    ("target", "is_filled", "is_leak"),
    [
        (LABELS == 0, LABELS == 0, True),
        (LABELS == 0, LABELS != 0, True),
        (LABELS == 0, (LABELS == 0) & (CONTINUOUS > 0), True),
        (LABELS, LABELS == 1, True),
        (CONTINUOUS, CONTINUOUS > 1, True),
        (CONTINUOUS, CONTINUOUS < -1, True),
        (LABELS == 0, CONTINUOUS > 0, False),
        (LABELS == 0, CONTINUOUS + (LABELS == 0) > 1, False),
        (CONTINUOUS > 2, LABELS == 0, False),
        (CONTINUOUS, LABELS == 0, False),
    ],
)
def test_missingness_is_reported_only_if_it_predicts_target(
    target, is_filled, is_leak, values, read_content
):
    frame = pd.DataFrame({"x": UNIFORM, "fee": np.where(is_filled, values, None), "y": target})
    table = read_content(frame.to_csv(index=False))
    assert find_leaking_columns(table.schema, table.x, table.y) == ["fee"] * is_leak
