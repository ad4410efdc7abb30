"""Atomic file writes that never overwrite a file that swarmfit did not write.

Each output directory has a manifest, `.swarmfit`, with the name and SHA-256 digest of every file
written there. A file is *managed* if it matches an entry. Only managed files are replaced or
deleted, so a file that the user has edited is preserved.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from uuid import uuid4

from swarmfit.errors import InputError

MANIFEST_NAME = ".swarmfit"


def is_managed_file(path: Path) -> bool:
    """Return whether `path` is a regular file whose name and digest are in the manifest."""
    manifest_path = path.with_name(MANIFEST_NAME)
    if path.is_symlink() or not (path.is_file() and manifest_path.is_file()):
        return False
    return _format_entry(path.name, path) in manifest_path.read_bytes().splitlines()


def check_can_overwrite(*paths: Path) -> None:
    """Raise `InputError` if any of `paths` exists and is not a managed file."""
    for path in paths:
        if os.path.lexists(path) and not is_managed_file(path):
            raise InputError(
                f"{path} was not written by swarmfit, or was modified later, so it is not "
                "overwritten. Move it, or use another output directory"
            )


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then flush that file to disk and rename it to `path`.

    If the body raises, `path` is unchanged. An `OSError` is converted to `InputError`.
    """
    temporary_path = path.with_name(f"{MANIFEST_NAME}-{uuid4().hex}.partial")
    try:
        try:
            yield temporary_path
            check_can_overwrite(path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            _append_entries(path.parent, [_format_entry(path.name, temporary_path)])
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error


def write_file(path: Path, content: str | bytes) -> None:
    """Atomically write `content` to `path`. Text is encoded as UTF-8."""
    write_files({path: content})


def write_files(contents: dict[Path, str | bytes]) -> None:
    """Atomically write each file of `contents`, and create missing parent directories.

    Nothing is written if any of the paths is an unmanaged file.
    """
    check_can_overwrite(*contents)
    for path, content in contents.items():
        with atomic_write(path) as temporary_path:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_managed_file(path: Path) -> None:
    """Delete `path` if it is a managed file, and otherwise do nothing."""
    if is_managed_file(path):
        path.unlink()


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in `directory`."""
    for temporary_path in directory.glob(f"{MANIFEST_NAME}-*.partial"):
        temporary_path.unlink(missing_ok=True)


def register_files(directory: Path, patterns: Iterable[str]) -> None:
    """Register the files that match the glob `patterns` as managed, if there is no manifest.

    Output directories of format 1 have none. Files outside `directory` are skipped.
    """
    if not (directory / MANIFEST_NAME).exists():
        for path in [path for pattern in patterns for path in directory.glob(pattern)]:
            if path.is_file() and path.resolve().is_relative_to(directory.resolve()):
                _append_entries(path.parent, [_format_entry(path.name, path)])
        _append_entries(directory, [])


def _format_entry(file_name: str, content_path: Path) -> bytes:
    with content_path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest().encode() + b" " + os.fsencode(file_name)


def _append_entries(directory: Path, entries: list[bytes]) -> None:
    """The manifest is append-only, so after a crash it lists both the old and the new version."""
    manifest_path = directory / MANIFEST_NAME
    if manifest_path.is_symlink():
        raise InputError(f"{manifest_path} is a symbolic link; expected a regular file. Remove it")
    with manifest_path.open("ab", buffering=0) as manifest:
        manifest.write(b"\n" + b"\n".join(entries))
        os.fsync(manifest.fileno())
