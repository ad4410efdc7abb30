"""Memory limits, checked before allocation where possible."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from swarmfit.errors import InputError

DEFAULT_ADVICE = "Lower trials, pso.particles, model.hidden or the batch size."


@cache
def get_host_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process may use: the RAM, or a lower limit of its cgroups."""
    limits, membership = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in membership.read_text("utf-8").splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):  # cgroup v2, or v1
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # A group may be hidden, or its limit "max".
                    limits.append(int((mount / directory / file_name).read_bytes()))
    return min(limits)


def require_memory(
    byte_count: int, device: torch.device, description: str, advice: str = DEFAULT_ADVICE
) -> None:
    """Raise `InputError` if `byte_count` exceeds half of the memory of `device`.

    The message starts with `description`, which names the allocation, and ends with `advice`.
    """
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = get_host_memory()
    if byte_count > total_bytes / 2:
        raise InputError(
            f"{description} would take {byte_count / 2**30:,.1f} GiB, and the limit is half of the "
            f"{total_bytes / 2**30:.1f} GiB on this {device.type}. {advice}"
        )


@contextmanager
def handle_out_of_memory() -> Iterator[None]:
    """Convert an out-of-memory error to an `InputError` that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory_error or "DefaultCPUAllocator" in str(error):
            raise InputError(f"Out of memory. {DEFAULT_ADVICE}") from error
        raise
