"""Exclusive creation of an output directory, and the manifest from which a run resumes."""

import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from swarmfit import atomic_io
from swarmfit.errors import InputError
from swarmfit.import_policy import list_untrusted_imports
from swarmfit.storage import migrations
from swarmfit.storage.results import (
    FORMAT_VERSION,
    RESULTS_FILE,
    RUN_FILES,
    RUN_METADATA_DIRECTORY,
    SWEEP_METADATA_DIRECTORY,
    check_format_version,
)


def create_output_directory(
    requested_directory: Path,
    write_metadata: Callable[[Path], object],
    metadata_name: str = RUN_METADATA_DIRECTORY,
    output_patterns: Iterable[str] = RUN_FILES,
    auto_increment: bool = False,
) -> Path:
    """Reserve a directory for a run or a sweep, and return it.

    The metadata directory is created by an atomic rename, so only one process can succeed, and no
    process sees it without its files.

    Args:
        write_metadata: Writes the metadata files into the directory that it is passed.
        metadata_name: The name of the metadata directory.
        output_patterns: Glob patterns of the files that will be written.
        auto_increment: If `requested_directory` is in use, try the suffixes `_2`, `_3` and so on
            instead of raising `InputError`.
    """
    for number in count(1):
        directory = requested_directory
        if number > 1:
            directory = directory.with_name(f"{directory.name}_{number}")
        is_in_use = any(
            (directory / name).exists()
            for name in (RUN_METADATA_DIRECTORY, SWEEP_METADATA_DIRECTORY, RESULTS_FILE)
        )
        if not is_in_use:
            paths = (path for pattern in output_patterns for path in directory.glob(pattern))
            atomic_io.check_can_overwrite(*paths)
            temporary_directory = directory / f"{metadata_name}-{uuid4().hex}"
            try:
                temporary_directory.mkdir(parents=True)
                atomic_io.register_files(directory, [])
                write_metadata(temporary_directory)
                temporary_directory.rename(directory / metadata_name)
                return directory
            except OSError as error:
                if not (directory / metadata_name).is_dir():
                    raise InputError(f"Cannot write to {directory}: {error.strerror}") from error
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
        if not auto_increment:
            break
    raise InputError(
        f"{requested_directory} already contains a run, which is never overwritten. Specify a new "
        f"directory, or continue with resume={requested_directory}"
    )


def get_slurm_job_id() -> str | None:
    """Return the ID of this process's Slurm job, which stays the same when the job is requeued."""
    return os.environ.get("SLURM_JOB_ID")


def find_requeued_directory(
    requested_directory: Path, auto_increment: bool, manifest_file: str, **expected_fields: Any
) -> Path | None:
    """Return the output directory that this Slurm job used before it was requeued, or `None`.

    Args:
        auto_increment: Whether the directory's name is generated. It then contains a timestamp, so
            the siblings of `requested_directory` are searched too.
        manifest_file: The manifest's path relative to the output directory.
        expected_fields: The values that the manifest must have, besides this job's ID.
    """
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return None
    expected_fields["slurm_job"] = get_slurm_job_id()
    paths = (
        requested_directory.parent.glob(f"*/{manifest_file}")
        if auto_increment
        else requested_directory.glob(manifest_file)
    )
    for path in sorted(paths):
        if (
            atomic_io.is_managed_file(path)
            and expected_fields.items() <= yaml.safe_load(path.read_bytes()).items()
        ):
            return path.parents[1]
    return None


@dataclass(frozen=True)
class RunManifest:
    """The config and overrides with which a run started, stored in `.hydra/` as Hydra does.

    Attributes:
        digest: A hash of the data's values; `None` for a sweep job that has not started.
    """

    config: dict[str, Any]
    overrides: list[str]
    digest: str | None = None
    slurm_job: str | None = field(default_factory=get_slurm_job_id)

    FILE = f"{RUN_METADATA_DIRECTORY}/run.yaml"

    def save(self, metadata_directory: Path) -> None:
        """Write `run.yaml`, and Hydra's conventional `overrides.yaml` and `config.yaml`."""
        documents = {
            metadata_directory / "overrides.yaml": self.overrides,
            metadata_directory / "config.yaml": self.config,
            metadata_directory / "run.yaml": {"format": FORMAT_VERSION, **asdict(self)},
        }
        atomic_io.write_files(
            {
                path: yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
                for path, document in documents.items()
            }
        )

    @classmethod
    def load(cls, run_directory: Path) -> RunManifest:
        """Read the manifest of `run_directory`, and migrate its config to the current format."""
        path = run_directory / cls.FILE
        try:
            content = yaml.safe_load(path.read_bytes())
            check_format_version(path, format_version := content.pop("format"))
            content["config"] = migrations.migrate_config(content["config"], format_version)
            list_untrusted_imports(
                content["config"]
            )  # Raises if the trust check could not read the config.
            return cls(**content)
        except FileNotFoundError:
            raise InputError(f"resume: {run_directory} contains no started run") from None
        except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is corrupt: {error}") from error
