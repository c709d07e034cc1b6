"""Checks that a job fits in the available memory before it starts."""

from contextlib import suppress
from pathlib import Path

from oodscope.runtime.errors import ResourceError

MIN_CHECKED_BYTES = 2**26  # smaller allocations are not worth a query to the system
_PROCESS_CGROUP_PATH, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_available_bytes() -> int:
    """Return the bytes that this process can still allocate, given free RAM and swap, RLIMIT_AS and cgroups."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    upper_bounds = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if hasattr(process, "rlimit"):
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            upper_bounds.append(address_space_limit - usage.vms)
    upper_bounds += [limit - usage.rss + usage.shared for limit in _read_cgroup_limits()]
    return max(0, min(upper_bounds))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits in bytes of this process's cgroup (v1 or v2) and of its ancestors."""
    if not _PROCESS_CGROUP_PATH.exists():
        return []
    limits = []
    for line in _PROCESS_CGROUP_PATH.read_text().splitlines():
        _, controllers, group_path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount_path = _CGROUP_ROOT / "memory" if controllers else _CGROUP_ROOT
        filename = "memory.limit_in_bytes" if controllers else "memory.max"
        process_group = Path(group_path.lstrip("/"))
        for group in (process_group, *process_group.parents):
            with suppress(OSError, ValueError):  # a container shows only some groups, and "max" means no limit
                limits.append(int((mount_path / group / filename).read_text()))
    return limits


def require_memory(byte_count: int, job: str, advice: str = "Give the largest sets a `limit`.") -> None:
    """Raise `ResourceError`, naming `job` and giving `advice`, if `byte_count` bytes are not available."""
    if byte_count <= MIN_CHECKED_BYTES:
        return
    free_bytes = get_available_bytes()
    if byte_count > free_bytes:
        raise ResourceError(
            f"{job} needs {byte_count / 1e9:,.1f} GB of memory, but {free_bytes / 1e9:,.1f} GB is free. {advice}"
        )
