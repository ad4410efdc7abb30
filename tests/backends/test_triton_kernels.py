"""Compilation and launch counts of the Triton kernels."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import swarmfit
from swarmfit import PSO, FuzzyCMeans, KMeans
from swarmfit.backends.losses import LOSSES
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.models import FeedForward
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.training import PSOTrainer
from swarmfit.sklearn import PSOClassifier

triton = pytest.importorskip("triton")
aten = torch.ops.aten

SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227}  # for one block, by compute capability
ALLOCATIONS = {aten.new_empty, aten.empty, aten.empty_like}


class OperationLog(TorchDispatchMode):
    """Records each kernel launch, and each torch operation that is not a view or an allocation."""

    def __init__(self):
        super().__init__()
        self.kernels, self.operations, self.float64_sizes = [], [], [0]
        self.is_in_kernel = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not self.is_in_kernel:
            if not function.is_view and function.overloadpacket not in ALLOCATIONS:
                self.operations.append(function)
            if torch.is_tensor(result) and result.dtype == torch.float64:
                self.float64_sizes.append(result.numel())
        return result


@contextmanager
def log_operations(monkeypatch):
    log, get_launcher = OperationLog(), triton.runtime.KernelInterface.__getitem__

    def get_logged_launcher(kernel, grid):
        def launch_and_log(*arguments, **constants):
            log.kernels.append(kernel.fn.__name__)
            log.is_in_kernel = True
            get_launcher(kernel, grid)(*arguments, **constants)
            log.is_in_kernel = False

        return launch_and_log

    with monkeypatch.context() as patch, log:
        patch.setattr(triton.runtime.KernelInterface, "__getitem__", get_logged_launcher)
        yield log


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_every_kernel_compiles_within_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    sources = (Path(swarmfit.__file__).parent / "backends" / "triton").glob("*.py")
    defined_names = {
        name
        for path in sources
        for name in re.findall(r"@triton.jit.*\ndef (\w+_kernel)\(", path.read_text("utf-8"))
    }
    assert {kernel["name"] for kernel in kernels} == defined_names
    limit = SHARED_MEMORY_KIB[capability] * 1024
    assert not [kernel for kernel in kernels if kernel["shared_bytes"] > limit]


@pytest.mark.parametrize(
    ("loss", "settings", "launch_count"),
    [
        ("cross_entropy", {}, 3),
        ("f1_macro", {"topology": "random", "bounds": (-1, 1), "batch_size": 9, "memory": True}, 4),
    ],
)
def test_swarm_iteration_has_at_most_four_launches_and_no_torch_operation(
    triton_target, loss, settings, launch_count, monkeypatch
):
    """Without a torch operation, nothing can synchronize the host with the device."""
    monkeypatch.setattr(
        "swarmfit.backends.torch.network.capture_graph",
        lambda function, device: lambda steps: function(steps.to(device)),
    )
    x, y = triton_target.move_tensors(torch.randn(30, 4).double(), torch.arange(30) % 3)
    training_set = TrainingSet(
        TrialSubset(x, y, np.ones((2, 30), bool)), 3, class_weight="balanced"
    )
    ensemble = Ensemble(FeedForward(4, 3, [5, 4]), 2).to(triton_target.device)
    settings = settings | {"particles": 3, "penalty": 1, "warm_up": 0}
    trainer = PSOTrainer(ensemble, training_set, LOSSES[loss], settings)
    trainer.run_iterations(1)
    with log_operations(monkeypatch) as short_log:
        trainer.run_iterations(1)
    with log_operations(monkeypatch) as long_log:
        trainer.run_iterations(4)
    assert (len(short_log.kernels), len(long_log.kernels)) == (launch_count, 4 * launch_count)
    assert (
        long_log.operations == short_log.operations
        and aten._local_scalar_dense.default not in long_log.operations
    )


def test_optimizer_launches_kernels(triton_target, monkeypatch):
    x, y = triton_target.move_tensors(torch.randn(20, 4), torch.arange(20) % 3)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3)).to(triton_target.device)
    optimizer = PSO(model.parameters(), 4, rule="classic", vectorise=True)

    def compute_loss():
        return nn.functional.cross_entropy(model(x), y)

    first_loss = optimizer.step(compute_loss)
    with log_operations(monkeypatch) as log:
        assert optimizer.step(compute_loss) <= first_loss
    assert log.kernels == ["move_kernel", "evaluate_kernel", "update_bests_kernel"]


def test_estimator_and_penalty_search_launch_kernels(triton_target, monkeypatch):
    monkeypatch.setattr("swarmfit.network.penalty_search.PENALTIES", (1.0,))
    monkeypatch.setattr(
        "swarmfit.network.config.PSOTrainingConfig.get_penalty_search_settings",
        lambda config: {"particles": 2, "iterations": 1},
    )
    x = np.random.default_rng(0).normal(size=(20, 2))
    model = PSOClassifier(
        [2], particles=2, max_iter=1, device=triton_target.device.type, random_state=0
    )
    model.fit(x, x[:, 0] > 0)
    with log_operations(monkeypatch) as log:
        assert model.fit(x, x[:, 0] > 0).predict(x).shape == (20,)
    assert log.kernels.count("finish_kernel") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_rows_are_not_widened_to_float64(triton_target, dtype, monkeypatch):
    x = torch.randn(600, 16, generator=torch.Generator().manual_seed(0)).to(
        triton_target.device, dtype
    )
    with log_operations(monkeypatch) as log:
        KMeans(4, max_iter=2).fit(x).predict(x)
        FuzzyCMeans(4, max_iter=2, m=1.1).fit(x).memberships(x)
    assert 0 < max(log.float64_sizes) < x.numel() / 4
