"""The kernel cache: locking, invalidation, and operation without a writable directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import swarmfit

COMPILE_MESSAGE = "Compiling kernels"
MOVE_SCRIPT = """
import torch
from swarmfit.swarm import Rule, Swarm
swarm = Swarm(torch.zeros(1, 2, 1), Rule(inertia=0.5), velocity=torch.ones(1, 2, 1))
swarm.move()
print(swarm.position[0, 0].item())
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package that a test may modify."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(swarmfit.__file__).parent, tmp_path / "swarmfit", ignore=ignore)


def run_workers(package, cache_directory, worker_count=1, setup="", **variables):
    """Run `MOVE_SCRIPT` concurrently, and return each worker's position and whether it compiled.

    PATH is empty, so no external compiler is available.
    """
    environment = os.environ | {
        "PYTHONPATH": str(package.parent),
        "NUMBA_CACHE_DIR": str(cache_directory),
        "PATH": "",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-B", "-c", setup + MOVE_SCRIPT]
    processes = [
        subprocess.Popen(command, env=environment | variables, **pipes) for _ in range(worker_count)
    ]
    outputs = [process.communicate() for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return sorted((float(stdout), COMPILE_MESSAGE in stderr) for stdout, stderr in outputs)


def test_one_worker_compiles_and_editing_a_helper_invalidates_the_cache(package, tmp_path):
    files = set(package.rglob("*"))
    results = run_workers(package, tmp_path / "cache", worker_count=3)
    assert results == [(0.5, False), (0.5, False), (0.5, True)]
    formulas = package / "backends" / "formulas.py"
    formulas.write_text(formulas.read_text("utf-8").replace("inertia * v", "-inertia * v"), "utf-8")
    assert run_workers(package, tmp_path / "cache") == [(-0.5, True)]
    assert set(package.rglob("*")) == files


def test_kernels_run_without_a_writable_cache_directory(package):
    files = set(package.rglob("*"))
    assert run_workers(package, package / "backends" / "formulas.py" / "cache") == [(0.5, True)]
    assert set(package.rglob("*")) == files


def test_help_does_not_load_numba():
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[2] / "train.py", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "hydra" in imports and "numba" not in imports


def test_a_truncated_cache_file_is_replaced(package, tmp_path):
    cache_directory = tmp_path / "cache"
    run_workers(package, cache_directory)
    for pattern in "*.nbi", "*.nbc":
        (path,) = cache_directory.rglob(pattern)
        path.write_bytes(path.read_bytes()[:40])
        assert run_workers(package, cache_directory) == [(0.5, True)]
    assert run_workers(package, cache_directory) == [(0.5, False)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_kernels_run_when_cache_writes_fail(package, tmp_path):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_workers(package, tmp_path / "cache", setup=limit_file_size) == [(0.5, True)]


def test_disabled_jit_falls_back_to_torch(package, tmp_path):
    assert run_workers(package, tmp_path / "cache", NUMBA_DISABLE_JIT="1") == [(0.5, False)]
