"""`swarmfit-predict`: predict the rows of a file with a run's model."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from swarmfit.cli.error_handling import handle_cli_errors, run_entry_point
from swarmfit.compute import process_state
from swarmfit.errors import InputError
from swarmfit.storage.results import CHECKPOINT_FILE, DETAILS_FILE, MODEL_FILE, RESULTS_FILE

READER_OPTION_HELP = {
    "encoding": "the text encoding, such as utf-8 or cp1251",
    "delimiter": "the field delimiter: comma, semicolon, tab, pipe or whitespace",
    "quote": "the quote character: double, single or none",
    "decimal": "the decimal separator: point or comma",
    "dates": "the order of day and month",
    "sheet": "the worksheet to read",
}


def run_console_script() -> None:
    """Run `main` as the console script."""
    run_entry_point(main)


def main(arguments: list[str] | None = None) -> None:
    """Write the predictions that `arguments` request. The default is `sys.argv[1:]`."""
    options = vars(_build_parser().parse_args(arguments))
    run_path, input_path, output_path, trust_code = map(
        options.pop, ("run", "file", "output", "trust_code")
    )

    with handle_cli_errors(), process_state.allow_cwd_imports(trust_code):
        # Imported lazily, so that --help does not wait for torch.
        from swarmfit.data.read import ReadOptions, read_like
        from swarmfit.data.write import write_csv
        from swarmfit.storage.predictor import load

        if output_path is not None and output_path.is_file():
            _check_output_path(output_path, run_path, input_path)
        predictor = load(run_path, trust_code)
        table = read_like(input_path, predictor.schema, ReadOptions(target=None, **options))
        for note in table.notes:
            print(note, file=sys.stderr)
        columns = table.add_key_columns(
            predictor.predict_columns(predictor.encode_features(table.x))
        )
        # The user specified this path, so it is opened like a shell redirection, not replaced.
        with output_path.open("wb") if output_path else nullcontext(sys.stdout.buffer) as stream:
            write_csv(stream, columns)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="swarmfit-predict",
        description="Predict each row of FILE with a run's model and preprocessing, as CSV.",
        epilog="Columns are matched by name. Example: swarmfit-predict outputs/RUN new.csv",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory, or its model.pt")
    parser.add_argument("file", type=Path, metavar="FILE", help="a table of new rows")
    parser.add_argument("-o", "--output", type=Path, help="the output file (default: stdout)")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the module class that the model names"
    )
    group = parser.add_argument_group("reader options for an ambiguous file, like dataset.*")
    for name, help_text in READER_OPTION_HELP.items():
        group.add_argument(f"--{name}", help=help_text)
    group.add_argument("--skip", type=int, help="the number of lines above the table")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether there is a header row"
    )
    return parser


def _check_output_path(output_path: Path, run_path: Path, input_path: Path) -> None:
    """Raise `InputError` if `output_path` is an input file or a file that the run requires."""
    run_directory = run_path if run_path.is_dir() else run_path.parent
    file_names = MODEL_FILE, CHECKPOINT_FILE, RESULTS_FILE, DETAILS_FILE
    protected_paths = {
        "the input file": [input_path, *input_path.glob("*")],
        "part of the run": [run_path, *(run_directory / name for name in file_names)],
    }
    for description, paths in protected_paths.items():
        if any(path.exists() and output_path.samefile(path) for path in paths):
            raise InputError(
                f"--output {output_path} is {description}, and would be overwritten. "
                "Specify another path"
            )
