"""Validating the arguments of `fit` and `predict`, which may be DataFrames with text columns."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_consistent_length, check_X_y
from sklearn.utils.validation import validate_data

from swarmfit.data.read import ReadOptions, encode_rows, read_table
from swarmfit.errors import InputError

NUMERIC_DTYPES = ["number", "bool"]
NO_TARGET = "no_validation"  # scikit-learn's default for `y` in `validate_data`


def validate_table(
    estimator: Any, X: Any, y: Any = NO_TARGET, *, reset: bool, **options: Any
) -> Any:
    """Call `validate_data`, after encoding `X` if `estimator` is fitted on non-numeric columns.

    With `reset`, this sets `estimator._schema` to the encoding, or to `None` for numeric data.
    """
    if reset:
        estimator._schema = None
    if reset and hasattr(X, "select_dtypes") and X.select_dtypes(exclude=NUMERIC_DTYPES).shape[1]:
        numeric_names = list(map(str, X.select_dtypes(NUMERIC_DTYPES).columns))
        table = read_table(X, ReadOptions(target=None, keep=numeric_names, group=None, time=None))
        estimator._schema, encoded = table.schema, table.x
    elif estimator._schema is None:
        return validate_data(estimator, X, y, reset=reset, **options)
    elif hasattr(X, "select_dtypes"):
        encoded = encode_rows(X, estimator._schema)
    else:
        raise InputError(
            f"X must be a DataFrame, as in fit, which had text columns; got {type(X).__name__}"
        )
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return check_array(encoded, **options) if y is NO_TARGET else check_X_y(encoded, y, **options)


def validate_sample_weight(sample_weight: Any, X: np.ndarray) -> np.ndarray | None:
    """Return one weight for each row of `X`, or `None` if `sample_weight` is."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(len(X), sample_weight, np.float64)
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    check_consistent_length(X, weights)
    if weights.ndim != 1 or weights.min() < 0:
        raise InputError(
            "sample_weight must be one number >= 0 for each row; "
            f"got shape {weights.shape} and minimum {weights.min():g}"
        )
    if not weights.any():
        raise InputError("sample_weight must have at least one nonzero weight; got all zeros")
    return weights
