"""Process setup and exit for the console scripts: an error prints a message, not a traceback."""

import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from swarmfit.errors import InputError, Interrupted


def run_entry_point(main: Callable[[], None]) -> None:
    """Call `main` as the entry point of this process. Global settings are not restored."""
    # Importing torch and Lightning creates a million objects that live until exit, so less frequent
    # garbage collection saves time.
    gc.set_threshold(500_000)
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # A consumer such as `head` closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Exit with a short message: status 130 on an interrupt, and 1 on an input or OS error."""
    try:
        with escape_unencodable_output():
            yield
    except (Interrupted, KeyboardInterrupt) as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        raise
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")


@contextmanager
def escape_unencodable_output() -> Iterator[None]:
    """Print escapes for characters that stdout cannot encode, as when Windows redirects it."""
    if not isinstance(stream := sys.stdout, io.TextIOWrapper):
        yield
        return
    previous_handler = stream.errors
    stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        stream.reconfigure(errors=previous_handler)
