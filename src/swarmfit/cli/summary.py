"""The final output of a sweep: its report, its table in the terminal, and its exit status."""

import sys
from pathlib import Path

from rich.console import Console

from swarmfit import report


def report_sweep(sweep_directory: Path, write_html: bool = True) -> None:
    """Write and print the summary of a sweep. Exit with status 1 if any of its jobs failed."""
    sweep = report.write_sweep(sweep_directory, write_html)
    Console().print(report.terminal.render_sweep_summary(sweep))
    if write_html:
        print(f"Report: {sweep_directory / report.PAGE_FILE_NAME}")
    else:
        print(f"Sweep directory: {sweep_directory}")
    if sweep.failures:
        sys.exit(1)
