"""What this machine lets the process use: cores, memory, and any NVIDIA card."""

import ctypes
import math
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
MAPS = Path("/proc/self/maps")
MOST_MAPS = Path("/proc/sys/vm/max_map_count")


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group of the process, and above it, that sets a limit there."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []:
        _, controllers, own = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 has one tree, with no name
            continue
        for group in (Path(own), *Path(own).parents):
            folder = GROUPS / controllers / group.relative_to("/")
            with suppress(OSError):
                words = " ".join((folder / name).read_text() for name in names).split()
                if words and all(map(str.isdigit, words)):  # no limit is "max" or -1
                    yield list(map(int, words))


def usable_cores() -> int:
    """The cores that the process may run on, within a container's quota."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory() -> float:
    """What the process holds and can still get, within the limits of its control groups and of `ulimit -v`."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().available + used.rss]
    limits += [most for name in ("memory.max", "memory.limit_in_bytes") for [most] in _limits("memory", name)]
    if hasattr(process, "rlimit") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(most - used.vms + used.rss)
    return min(limits)


def free_memory_maps() -> float:
    """How many more regions of memory the process may map. Only Linux has a limit."""
    with suppress(OSError):
        return int(MOST_MAPS.read_text()) - MAPS.read_bytes().count(b"\n")
    return math.inf


def peak_memory() -> int:
    """The most bytes that the process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory() -> None:
    """glibc keeps what other threads have freed, which after a compilation is half a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def has_nvidia_card() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:  # Windows and WSL have no such files
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout.startswith(b"GPU")
    except (OSError, subprocess.TimeoutExpired):
        return False
