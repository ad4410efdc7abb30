"""Each backend on each device that it supports here. Without a GPU, Triton is interpreted."""

import json
import os
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch

from swarmfit.backends.fallback import FAILED_DEVICES
from swarmfit.cli.train import main

HAS_CUDA = torch.cuda.is_available()
TARGETS = [
    "torch-cpu",
    "numba-cpu",
    *(["torch-cuda", "triton-cuda"] if HAS_CUDA else ["triton-cpu"]),
]


class Target(NamedTuple):
    backend: str
    device: torch.device

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device.type == "cpu"

    def make_generators(self, case_count):
        """Yield seeded generators. Triton gets fewer, as it compiles or interprets each case."""
        name = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2]
        for seed in range(max(2, case_count // 10) if self.backend == "triton" else case_count):
            print(f"seed {seed}")
            yield np.random.default_rng([seed, *name.encode()])

    def move_tensors(self, *tensors):
        return [None if tensor is None else tensor.to(self.device) for tensor in tensors]

    @staticmethod
    @contextmanager
    def use_reference():
        with patch.dict(os.environ, SWARMFIT_BACKEND="torch"):
            yield


def activate_target(name, monkeypatch):
    backend, device = name.split("-")
    if backend == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.setenv("SWARMFIT_BACKEND", backend)
    yield Target(backend, torch.device(device))
    failures = set(FAILED_DEVICES)
    FAILED_DEVICES.clear()
    assert not failures, "torch replaced the backend under test"


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    yield from activate_target(request.param, monkeypatch)


@pytest.fixture
def triton_target(monkeypatch):
    yield from activate_target(TARGETS[-1], monkeypatch)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Run the command line on a target's device, and return its results."""
    monkeypatch.chdir(tmp_path)

    def run_training(target, name, *overrides):
        if not overrides[0].startswith("resume="):
            defaults = (
                "report=false",
                "baselines=false",
                f"trainer.accelerator={target.device.type}",
            )
            overrides = *defaults, *overrides, f"hydra.run.dir={name}"
        main(list(overrides))
        return json.loads((tmp_path / name / "results.json").read_text())

    return run_training
