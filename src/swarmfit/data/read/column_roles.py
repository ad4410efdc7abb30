"""Assign column roles from names and options: the target, IDs, and the keys of a split."""

import re
from zlib import crc32

import numpy as np

from swarmfit.data.read import infer_types
from swarmfit.data.read.cell_parsers import MISSING_MARKERS, split_words
from swarmfit.data.read.column_parsers import read_dates, read_numbers
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.split_constraints import SplitConstraint
from swarmfit.data.table import Categorical

# In descending order of priority.
TARGET_NAMES = ("target", "label", "outcome", "diagnosis", "survived", "churn", "class", "species")
SUBJECT_WORDS = {"subject", "subj", "patient", "participant", "person", "animal", "speaker", "user"}
SUBJECT_WORDS |= {"customer", "student", "volunteer"}
ID_SUFFIXES = {"id", "no", "nr", "num", "number", "code", "name", "#"}
MAX_ID_LENGTH = 64  # characters; longer values are free text
REPEATED_ID = re.compile(r"(.*\d.*)[_-]\d{1,2}")  # a subject ID and a repetition number: S01_1


def find_named_target(columns: list[RawColumn]) -> RawColumn | None:
    """Return the column with a typical target name, if any. The last column has priority."""
    columns_by_name = {
        " ".join(split_words(column.header_name)).removesuffix(" label"): column
        for column in columns
    }
    named_targets = [columns_by_name[name] for name in TARGET_NAMES if name in columns_by_name]
    if columns_by_name.get("y") is columns[-1] or columns[-1] in named_targets:
        return columns[-1]
    return next(iter(named_targets), None)


def is_id_column(column: RawColumn) -> bool:
    """Return whether a column that was dropped as an ID or free text is an ID."""
    is_short = (
        not isinstance(column.cells, Categorical)
        or max(map(len, column.head), default=0) <= MAX_ID_LENGTH
    )
    return is_short or infer_types.get_id_name_confidence(column) == "certain"


def is_named_like_subject(column: RawColumn) -> bool:
    """Return whether the name of `column` is like `patient`, `subject no` or `userID`."""
    first_word, *other_words = split_words(column.header_name) or [""]
    return first_word.removesuffix("id") in SUBJECT_WORDS and ID_SUFFIXES.issuperset(other_words)


def build_group_constraint(column: RawColumn) -> SplitConstraint:
    """Return a constraint that keeps rows with equal values of `column` in one partition."""
    keys = (
        _hash_labels(column.cells)
        if isinstance(column.cells, Categorical)
        else np.asarray(column.cells)
    )
    return SplitConstraint("group", keys, f"rows with the same {column.name!r} stay together")


def build_prefix_constraint(column: RawColumn) -> SplitConstraint | None:
    """Group IDs such as `S01_1` and `S01_2`. Return None if the IDs do not have that form."""
    if not column.head or not all(map(REPEATED_ID.fullmatch, column.head)):
        return None
    names = [(REPEATED_ID.fullmatch(name) or [name] * 2)[1] for name in column.labels.names]
    reason = f"rows whose {column.name!r} differs only in its last number stay together"
    return SplitConstraint("group", _hash_labels(Categorical(column.labels.codes, names)), reason)


def build_time_constraint(column: RawColumn) -> SplitConstraint:
    """Return a constraint that holds out the rows with the latest values of `column`."""
    times = (read_dates if infer_types.infer_kind(column) == "date" else read_numbers)(column)[1]
    return SplitConstraint(
        "time", np.array(times), f"the rows that are later in {column.name!r} are held out"
    )


def count_groups(column: RawColumn, constraint: SplitConstraint) -> tuple[int, int]:
    """Return the number of distinct keys, and of rows that have a key, on all ranks."""
    assert constraint.keys is not None
    valid_keys = constraint.keys[~np.isnan(constraint.keys)]
    group_count = len(np.unique(np.concatenate(column.ranks.all_gather(np.unique(valid_keys)))))
    return group_count, column.sum_over_ranks(len(valid_keys))


def _hash_labels(labels: Categorical) -> np.ndarray:
    """Hash each row's label, identically on all ranks. A collision only merges two groups."""
    texts = (name.strip() for name in labels.names)
    keys = [
        np.nan if text in MISSING_MARKERS else crc32(text.casefold().encode()) for text in texts
    ]
    return np.array(keys, float)[labels.codes]
