"""`swarmfit-report`: rebuild the report of a run, or of any directory of runs."""

import argparse
from pathlib import Path

from rich.console import Console

from swarmfit.cli.error_handling import handle_cli_errors, run_entry_point


def run_console_script() -> None:
    """Run `main` as the console script."""
    run_entry_point(main)


def main(arguments: list[str] | None = None) -> None:
    """Write the report that `arguments` request. The default is `sys.argv[1:]`."""
    parser = argparse.ArgumentParser(
        prog="swarmfit-report",
        description="Rebuild the report of one run, or compare all the runs under a directory.",
        epilog="The exit status is 1 if a job under DIR failed; the other jobs are still reported.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="for example, outputs/SWEEP")
    directory = parser.parse_args(arguments).directory

    # Imported lazily, so that --help does not wait for matplotlib.
    from swarmfit import report
    from swarmfit.cli.summary import report_sweep
    from swarmfit.storage.results import RESULTS_FILE, Results, load_details

    with handle_cli_errors():
        if (directory / RESULTS_FILE).exists():
            report_path = report.write_run(directory)
            results, details = Results.load(directory), load_details(directory)
            Console().print(report.terminal.render_run_summary(results, details))
            print(f"Report: {report_path}")
        else:
            report_sweep(directory)
