"""What this process may use of the machine."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_THREADS = 1024
_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    return os.cpu_count() or 1


@cache
def memory_limit() -> int:
    """Returns the bytes of memory that the machine has, or its container if that has fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # There is no such group, or it says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)
