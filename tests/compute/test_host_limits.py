"""Resource limits of the process: its cgroup's memory, and its process group's devices."""

import psutil
import pytest
import torch
import torch.distributed as dist

from swarmfit.compute.memory import get_host_memory
from swarmfit.compute.ranks import Ranks


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 2000),
        ("5:cpu:/\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_memory_limit_is_the_minimum_over_cgroups(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_host_memory(tmp_path) == expected


def test_memory_limit_without_cgroups_is_total_ram(tmp_path):
    assert get_host_memory(tmp_path) == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("configuration", "device", "expected"),
    [
        ("cpu:gloo,meta:nccl", "meta", "meta"),
        ("cpu:gloo,meta:nccl", "cpu", "cpu"),
        ("meta:nccl", "cpu", "meta"),
    ],
)
def test_a_reduction_uses_a_device_of_the_process_group(
    configuration, device, expected, monkeypatch
):
    """The meta device substitutes for CUDA."""

    def report_device(tensor, operation):
        raise LookupError(tensor.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda: configuration)
    monkeypatch.setattr(dist, "all_reduce", report_device)
    with pytest.raises(LookupError, match=expected):
        Ranks(0, 2).all_reduce_sum(torch.ones(2, device=device))
