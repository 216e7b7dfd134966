"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Host:
    cores: int
    cores_reason: str
    memory_bytes: int
    memory_reason: str
    numa_nodes: int
    has_amx: bool = False


def inspect_host(root: Path = Path("/"), budget_bytes: int | None = None) -> Host:
    cores = [(_physical_cores(root), "physical cores that this process may use")]
    machine = psutil.virtual_memory()
    memory = (
        [(int(budget_bytes), "the memory budget"), (machine.total, "all that the machine has")]
        if budget_bytes
        else [(machine.available, "available on the machine")]
    )
    for folder in _cgroups(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if quota[0].isdigit():
            cores.append((max(1, int(quota[0]) // int(quota[1])), "the container's CPU limit"))
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            memory.append((int(limit), "the container's memory limit"))
    nodes = len(list(root.glob("sys/devices/system/node/node[0-9]*")))
    has_amx = "amx_tile" in _read(root / "proc/cpuinfo")
    return Host(*min(cores), *min(memory), numa_nodes=max(1, nodes), has_amx=has_amx)


def _physical_cores(root: Path) -> int:
    """A core's second hardware thread adds nothing to kernels that already fill its units."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, since any of them may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # v1, or v2
            path = Path(group.lstrip("/"))
            yield from (mount / part for part in (path, *path.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
