"""Size limits for tables. Each is checked before the corresponding memory is allocated."""

from swarmfit.errors import InputError

MAX_FILE_BYTES = 8 * 2**30
MAX_DECOMPRESSED_BYTES = 2**30
MAX_SHEET_ROWS = 2**20  # Excel's own limit
MAX_SHEET_CELLS = 50_000_000
MAX_LINE_LENGTH = 2**22
MAX_COLUMNS = 20_000
MAX_CATEGORIES = 10_000
MAX_CLASSES = 1_000
MAX_CELLS = 500_000_000


def check_limit(item_name: str, count: int, limit: int, advice: str) -> None:
    """Raise `InputError` with `advice` if `count`, the number of `item_name`, exceeds `limit`."""
    if count > limit:
        raise InputError(
            f"Too many {item_name}: counted {count:,}; the limit is {limit:,}. {advice}"
        )


def check_shape(row_count: int, column_count: int) -> None:
    """Raise `InputError` if a table has too many columns, or too many cells for one process."""
    check_limit(
        "columns", column_count, MAX_COLUMNS, "Each row must be one sample; save fewer columns"
    )
    advice = "Use fewer rows, or shard a directory of Parquet files across more processes"
    check_limit("cells for one process", row_count * column_count, MAX_CELLS, advice)
