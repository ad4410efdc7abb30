"""The list of a sweep's jobs, which is stored before any of them runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from swarmfit import atomic_io
from swarmfit.errors import InputError
from swarmfit.storage.migrations import migrate_config
from swarmfit.storage.results import (
    FAILURE_FILE,
    FORMAT_VERSION,
    SWEEP_MANIFEST_FILE,
    check_format_version,
    save_failure,
)
from swarmfit.storage.run_directory import RunManifest, create_output_directory, get_slurm_job_id


@dataclass(frozen=True)
class SweepManifest:
    """The arguments and jobs with which a sweep started.

    Attributes:
        arguments: The unmodified command-line arguments.
        jobs: A dictionary per job, with its subdirectory (`place`), its `overrides`, and one of:
            its `config`; the error message (`cause`) if the config is invalid; or the subdirectory
            of a job (`same_as`) that differs only in keys that the method ignores. Empty for a
            hyperparameter search, which samples each job from the results of earlier ones.
    """

    arguments: list[str]
    jobs: list[dict[str, Any]] = field(default_factory=list)
    slurm_job: str | None = field(default_factory=get_slurm_job_id)

    FILE = SWEEP_MANIFEST_FILE

    def save(self, metadata_directory: Path) -> None:
        """Write `plan.json`."""
        content = {"format": FORMAT_VERSION, **asdict(self)}
        atomic_io.write_file(metadata_directory / Path(self.FILE).name, json.dumps(content))

    @classmethod
    def load(cls, sweep_directory: Path) -> SweepManifest:
        """Read and migrate the manifest. Return an empty one if there is none, as in format 1."""
        if not (path := sweep_directory / cls.FILE).exists():
            return cls([])
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, format_version := content.pop("format"))
            for job in content["jobs"]:
                # Raises ValueError if the job's directory is outside the sweep directory.
                (sweep_directory / job["place"]).resolve().relative_to(sweep_directory.resolve())
                if job.get("config"):
                    job["config"] = migrate_config(job["config"], format_version)
            return cls(**content)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is corrupt: {error}") from error

    @property
    def swept_keys(self) -> list[str]:
        """The config keys whose values differ between jobs."""
        job_overrides = [
            dict(override.lstrip("+").partition("=")[::2] for override in job["overrides"])
            for job in self.jobs
        ]
        return [
            key
            for key in next(iter(job_overrides), {})
            if len({overrides.get(key) for overrides in job_overrides}) > 1
        ]

    def create_run_directories(self, sweep_directory: Path) -> list[Path]:
        """Write each job's manifest or failure, if missing. Return the runnable jobs' paths."""
        run_directories = []
        for job in self.jobs:
            run_directory = sweep_directory / job["place"]
            if "config" in job:
                run_directories.append(run_directory)
                if not (run_directory / RunManifest.FILE).exists():
                    manifest = RunManifest(job["config"], job["overrides"])
                    create_output_directory(run_directory, manifest.save)
            elif "cause" in job and not (run_directory / FAILURE_FILE).exists():
                save_failure(run_directory, job["overrides"], job["cause"])
        return run_directories
