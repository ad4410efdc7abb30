"""Find the date column that records when each row was observed."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from swarmfit.data.read import infer_types
from swarmfit.data.read.cell_parsers import split_words
from swarmfit.data.read.column_parsers import read_dates
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.read.splitting import dependence
from swarmfit.data.read.splitting.inputs import SplitInputs
from swarmfit.errors import InputError

MIN_DATES = 10
MAX_EVENT_LOG_DAYS = 3653
BIRTH_WORDS = {"birth", "birthdate", "birthday", "born", "dateofbirth", "dob"}


def read_date_columns(inputs: SplitInputs) -> Iterator[tuple[RawColumn, np.ndarray]]:
    """Yield each date column with this rank's days since 1970."""
    for column in inputs.columns:
        if column in inputs.features and column not in inputs.categorical:
            schema_column, values = inputs.features[column]
            if schema_column.kind == "date":
                yield column, values
        elif infer_types.infer_kind(column) == "date":
            with suppress(InputError):  # A dropped column need not be readable.
                yield column, read_dates(column)[1]


def find_time_column(inputs: SplitInputs, dates: dict[RawColumn, np.ndarray]) -> RawColumn | None:
    """Return the first regular series in `dates`, else the first column of event times."""
    event_columns = []
    for column, local_days in dates.items():
        is_known = ~np.isnan(local_days + inputs.target)
        days = inputs.gather(local_days[is_known])
        date_count = len(np.unique(days))
        labelled_count = column.sum_over_ranks(np.sum(~np.isnan(inputs.target)))
        if date_count < MIN_DATES or len(days) < 0.9 * labelled_count:
            continue
        is_time_of_day = days.min() >= 0 and days.max() < 1
        is_cyclic = is_time_of_day and date_count < 0.9 * len(days)
        if is_cyclic or BIRTH_WORDS.intersection(split_words(column.header_name)):
            continue
        if not is_time_of_day and dependence.is_regular_series(days):
            return column
        if _has_age_column(inputs, local_days):
            continue
        # Irregular dates over decades are usually attributes of the rows, as birth dates are.
        is_event_log = not is_time_of_day and np.ptp(days) <= MAX_EVENT_LOG_DAYS
        target = inputs.gather(inputs.target[is_known])
        if is_event_log or dependence.is_autocorrelated(days, target):
            event_columns.append(column)
    return next(iter(event_columns), None)


def _has_age_column(inputs: SplitInputs, local_days: np.ndarray) -> bool:
    """Return whether a column is the time since the date, so all rows were observed at once."""
    row_indices = inputs.sample_groups(local_days)
    days = inputs.gather(local_days[row_indices])
    numeric_features = [
        values
        for schema_column, values in inputs.features.values()
        if schema_column.kind == "number"
    ]
    return any(
        dependence.is_age(days, inputs.gather(values[row_indices]))
        for values in (inputs.target, *numeric_features)
    )
