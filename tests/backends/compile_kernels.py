"""Compile every Triton kernel for a GPU that need not be present, and print their resources.

Usage: python compile_kernels.py CAPABILITY, such as 86. Each line of output is a JSON object.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from swarmfit.backends.interface import MLPSpec
from swarmfit.backends.triton import TritonBackend, cases, network, points
from swarmfit.models import ACTIVATIONS
from swarmfit.swarm.topology import get_neighborhood

CPU = torch.device("cpu")


def run_cases(backend):
    """Cover each kernel's branches, and the largest tiles that the backend chooses."""
    for dtype, particle_count, topology, *options in [
        (torch.float32, 32, "elite", False, False),
        (torch.float32, 1024, "global", True, True, (True, False), True),
        (torch.float64, 100, "random", False, True, (False, False)),
    ]:
        settings = cases.SwarmSettings(
            dtype, particle_count, get_neighborhood(topology, particle_count), *options
        )
        cases.run_swarm_case(backend, CPU, settings)
    cases.run_batch_case(backend, CPU, 0.0, torch.float32)
    hidden_widths = [3] * len(ACTIVATIONS)
    for widths, activations, *options in [
        ((63, 20, 4), ["tanh"], "cross_entropy", False, None, True),
        ((4, 200, 3), ["relu"], "f1_macro", True, (3.0, torch.int64), True),
        ((9, 20, 1), ["gelu"], "squared_error", False, None, None),
        ((9, 20, 1), ["relu"], "poisson", False, (0.0, torch.float32), False),
        ((9, 20, 1), ["relu"], "robust_error", False, None, None),
        ((9, 20, 2), ["relu"], "", False, None, None),
        ((300, 128, 32, 64), ["relu"] * 2, "class_entropies", False, None, False),
        ((5, 32, 128, 16), ["tanh"] * 2, "cost", True, None, None),
        ((5, *hidden_widths, 1), ACTIVATIONS, "absolute_error", False, None, None),
        ((5, 7), [], "error_rate", False, None, None),
    ]:
        cases.run_network_case(backend, CPU, MLPSpec(widths, tuple(activations)), *options)
    for table in (torch.float32, 2, False), (torch.float32, 128, True), (torch.float64, 770, False):
        for operation in "assign", "sum", "measure", "score":
            cases.run_points_case(backend, CPU, operation, *table)


def replace_launch_with_compilation(capability, on_compiled):
    run = JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **options):
        on_compiled(run(kernel, *arguments, warmup=True, **options))

    JITFunction.run = compile_kernel
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    for module in network, points, sys.modules[TritonBackend.__module__]:
        module.is_verified = lambda *_: True


def print_resources(kernel):
    print(json.dumps({"name": kernel.name, "shared_bytes": kernel.metadata.shared}), flush=True)


if __name__ == "__main__":
    replace_launch_with_compilation(int(sys.argv[1]), print_resources)
    run_cases(TritonBackend())
