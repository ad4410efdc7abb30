"""Serialization of models and checkpoints: tensors and primitive values, with a format version."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch

from swarmfit import atomic_io
from swarmfit.errors import InputError
from swarmfit.storage import migrations
from swarmfit.storage.results import FORMAT_VERSION, check_format_version


def save_archive(path: Path, content: dict[str, Any]) -> None:
    """Write `content` and the format version to `path` atomically, with `torch.save`."""
    with atomic_io.atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save({"format": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # Torch's archive writer wraps the OSError of a full disk.
            raise error.__context__ or error from None


def load_archive(path: Path) -> dict[str, Any]:
    """Load `path` onto the CPU without running pickled code, and migrate an earlier format."""
    try:
        with ZipFile(path) as archive:  # `torch.load` does not verify the archive's checksums.
            if corrupt_member := archive.testzip():
                raise BadZipFile(f"checksum mismatch in {corrupt_member}")
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format_version(path, content["format"])
        if content["format"] == 1:
            migrations.migrate_state_from_format_1(content.get("state") or content["state_dict"])
        if content["format"] <= 2 and "state" in content:
            migrations.migrate_model_from_format_2(content)
    except InputError:
        raise
    except UnpicklingError as error:
        raise InputError(
            f"{path} contains objects other than tensors and primitive values"
        ) from error
    except (OSError, BadZipFile, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is missing or corrupt: {error}") from error
    return content
