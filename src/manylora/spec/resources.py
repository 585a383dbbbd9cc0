"""The memory and the cores that this process may use.

Inside a container, psutil and torch still report the whole machine. The container's limits are
those of its Linux control group (cgroup), and of each group above that one.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# For cgroup v2 and v1: the files with the limit and the usage, and the prefix of the counters in
# memory.stat that include the groups below.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class _MemoryLimit(NamedTuple):
    limit: int  # bytes
    used: int  # bytes, without the file cache, which the kernel gives up when memory is short


def total_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limits = [cgroup.limit for cgroup in _memory_limits()]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    """The bytes that can still be allocated, both on the machine and in the container."""
    unused = [max(cgroup.limit - cgroup.used, 0) for cgroup in _memory_limits()]
    return min([psutil.virtual_memory().available, *unused])


def usable_cores() -> int:
    """The machine's cores, or the container's CPU quota, rounded up, if that is lower."""
    cores = os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        v1_words = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or v1_words:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean no limit
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _memory_limits() -> Iterator[_MemoryLimit]:
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(folder / limit_file) + _words(folder / usage_file):
                case [limit, usage] if limit.isdigit():  # "max" means no limit
                    yield _MemoryLimit(int(limit), int(usage) - _file_cache(folder, prefix))


def _file_cache(folder: Path, prefix: str) -> int:
    """The bytes of a cgroup's usage that only cache files, such as a checkpoint just read."""
    words = _words(folder / "memory.stat")
    counters = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup for a controller, and each folder above it.

    Some may not exist: Docker mounts the container's own group in place of the top one.
    """
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # v2 has one tree for all controllers
            top = CGROUP_MOUNT
        elif controller in controllers.split(","):
            top = CGROUP_MOUNT / controller
        else:
            continue
        relative = Path(path.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield top / folder


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    """A file's text. It is empty where the system or this version of cgroups has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""
