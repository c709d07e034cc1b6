"""Available memory under cgroup limits."""

from types import SimpleNamespace

import psutil
import pytest

from oodscope.runtime import memory


@pytest.mark.parametrize(
    ("process_cgroups", "files"),
    [
        ("0::/jobs/mine", {"jobs/mine/memory.max": "max", "jobs/memory.max": 10**10}),
        ("4:cpu:/\n3:memory:/jobs/mine\n0::/", {"memory/jobs/mine/memory.limit_in_bytes": 10**10}),
        ("3:memory:/docker/abc", {"memory/memory.limit_in_bytes": 10**10}),
    ],
)
def test_available_bytes_respects_ancestor_cgroup_limit(tmp_path, monkeypatch, process_cgroups, files):
    for name, content in (files | {"cgroup": process_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))
    assert 0 < memory.get_available_bytes() < 10**10
