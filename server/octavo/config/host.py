"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
import subprocess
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
    numa_nodes: int  # of the machine
    own_nodes: tuple[int, ...] = (0,)  # those that have cores which this process may use


def inspect_host(root: Path = Path("/"), budget_bytes: int | None = None) -> Host:
    cores = [_physical_cores(root)]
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
    nodes = list(root.glob("sys/devices/system/node/node[0-9]*"))
    own = [x.name for x in nodes if _cpu_list(x / "cpulist") & os.sched_getaffinity(0)]
    numbers = tuple(sorted(int(name.removeprefix("node")) for name in own))
    return Host(*min(cores), *min(memory), max(1, len(nodes)), numbers or (0,))


def _physical_cores(root: Path) -> tuple[int, str]:
    """A core's second hardware thread adds nothing to kernels that already fill its units. An
    efficiency core would keep the others waiting for its last task in every op."""
    if psutil.MACOS:
        count = subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"])
        return int(count), "performance cores"
    allowed = os.sched_getaffinity(0)
    fastest = allowed & _cpu_list(root / "sys/devices/cpu_core/cpus")  # on Intel's hybrid CPUs
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / siblings.format(cpu)) or cpu for cpu in fastest or allowed}
    return len(cores), f"{'performance' if fastest else 'physical'} cores that this process may use"


def _cpu_list(file: Path) -> set[int]:
    """Such as 0-3,8."""
    ranges = [part.split("-") for part in _read(file).split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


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
