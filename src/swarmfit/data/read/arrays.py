"""Samples that are arrays of one shape, such as images. No column is dropped or reinterpreted."""

from dataclasses import replace
from math import prod
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np

from swarmfit.compute.ranks import Ranks
from swarmfit.data.read import limits
from swarmfit.data.read.cell_parsers import format_number
from swarmfit.data.table import Column, Schema, Table
from swarmfit.errors import InputError, format_items

# The names of the arrays in an `.npz` file. Each may have the suffix `_train` or `_test`.
FEATURE_KEYS = ("x", "X", "data", "images", "features", "arr_0")
TARGET_KEYS = ("y", "Y", "target", "targets", "labels", "arr_1")


class Samples(NamedTuple):
    x: np.ndarray  # (rows, ...)
    y: np.ndarray | None  # (rows,)


def is_sample_file(source: object) -> bool:
    """Return whether `source` names an `.npz` file, or an `.npy` file with over two axes."""
    if not isinstance(source, str | PathLike) or not (path := Path(source).expanduser()).is_file():
        return False
    try:
        if is_zipfile(path):
            with ZipFile(path) as archive:
                return {Path(name).suffix for name in archive.namelist()} == {".npy"}
        return path.suffix == ".npy" and np.load(path, mmap_mode="r").ndim > 2
    except OSError, ValueError, EOFError, BadZipFile:  # The table reader names the cause.
        return False


def load_samples(path: Path, target: str | int | None) -> tuple[Samples, Samples | None]:
    """Return the samples of a file, and its test samples if it has any.

    Args:
        target: The name of the array of targets, `auto`, or `None` to ignore it.
    """
    if not is_zipfile(path := path.expanduser()):
        return Samples(np.load(path, mmap_mode="r"), None), None
    try:
        with np.load(path) as arrays:
            byte_count = sum(member.file_size for member in arrays.zip.infolist())
            limits.check_limit("bytes", byte_count, 8 * limits.MAX_CELLS, "Use fewer samples")

            def find_array(keys: tuple[str, ...], suffixes: tuple[str, ...]) -> np.ndarray | None:
                names = [key + suffix for suffix in suffixes for key in keys]
                return next((arrays[name] for name in names if name in arrays), None)

            target_keys = TARGET_KEYS if target == "auto" else (str(target),) * (target is not None)
            x, y = (find_array(keys, ("_train", "")) for keys in (FEATURE_KEYS, target_keys))
            if x is None or (y is None and target not in ("auto", None)):
                expected_keys = FEATURE_KEYS if x is None else target_keys
                raise InputError(
                    f"Expected an array named {' or '.join(expected_keys)}; "
                    f"got {format_items(arrays.files)}"
                )
            test_x, test_y = (find_array(keys, ("_test",)) for keys in (FEATURE_KEYS, target_keys))
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"Cannot read {path}. {error}") from None
    return Samples(x, y), None if test_x is None else Samples(test_x, test_y)


def build_sample_table(samples: Samples, ranks: Ranks, task: str = "auto") -> Table:
    """Return this rank's rows of training `samples`, with one column for each array element."""
    x, y = _validate_samples(samples)
    sample_shape = list(x.shape[1:])
    columns = [
        Column(f"x[{','.join(map(str, indices))}]", position)
        for position, indices in enumerate(np.ndindex(*sample_shape))
    ]
    schema = Schema(columns, width=len(columns), named=False, sample_shape=sample_shape)
    notes = [f"Each sample has the shape {tuple(sample_shape)}."] * (len(sample_shape) > 1)
    if y is not None:
        values = np.unique(y[y == y])
        if task == "auto":
            is_continuous = y.dtype.kind == "f" and len(values) > 2
            task = "regression" if is_continuous else "classification"
            notes.append(f"Inferred task={task} from the targets' dtype, {y.dtype}.")
        if task == "classification":
            advice = "If the target is continuous, set task=regression"
            class_limit = min(limits.MAX_CLASSES, max(2, len(y) // 2))
            limits.check_limit("classes", len(values), class_limit, advice)
        classes = _format_labels(values) if task == "classification" else []
        schema = replace(schema, target="y", task=task, classes=classes)  # type: ignore[arg-type]
    return replace(encode_samples(Samples(x, y), schema, ranks), notes=notes)


def encode_samples(samples: Samples, schema: Schema, ranks: Ranks) -> Table:
    """Return this rank's rows of `samples` under `schema`, whose classes gain any unseen ones."""
    x, y = _validate_samples(samples)
    expected_shape = tuple(schema.sample_shape or [sum(schema.encoded_widths)])
    if x.shape[1:] not in (expected_shape, (prod(expected_shape),)):
        raise InputError(f"Each sample must have the shape {expected_shape}; got {x.shape[1:]}")
    if y is not None and schema.task == "classification":
        is_labelled = y == y
        values, indices = np.unique(y[is_labelled], return_inverse=True)
        labels = _format_labels(values)
        schema = replace(schema, classes=list(dict.fromkeys([*schema.classes, *labels])))
        y = np.full(len(y), -1)
        y[is_labelled] = np.array([schema.classes.index(label) for label in labels])[indices]
    elif y is not None and schema.task == "regression":
        if y.dtype.kind not in "biuf" or np.isinf(y).any():
            raise InputError(f"task=regression requires finite numeric targets; got {y.dtype}")
        y = y.astype(np.float64)
    shard = ranks.get_shard(len(x))
    features = np.array(x[shard], np.float64, order="C").reshape(-1, prod(expected_shape))
    if any(ranks.all_gather(bool(np.isinf(features).any()))):
        raise InputError("The samples have infinite values. Replace them, with NaN if missing")
    targets = None if y is None or schema.task is None else y[shard]
    return Table.from_shard(features, targets, schema, [], 0, ranks)


def _validate_samples(samples: Samples) -> Samples:
    """Return `samples` with at least one feature axis and with targets of shape (rows,)."""
    x, y = samples
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise InputError(
            f"The samples must be real numbers of shape (rows, ...); got {x.dtype} {x.shape}"
        )
    limits.check_shape(len(x), x[0].size)
    if y is not None and (y.shape[:1] != x.shape[:1] or y.size != len(x)):
        raise InputError(
            f"The targets must have the shape ({len(x)},), with one class or number for each "
            f"sample; got {y.shape}"
        )
    return Samples(x[:, None] if x.ndim == 1 else x, None if y is None else y.reshape(-1))


def _format_labels(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "f":
        return list(map(format_number, values.tolist()))
    return values.astype(str).tolist()
