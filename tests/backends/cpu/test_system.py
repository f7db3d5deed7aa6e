import mmap
import os
import weakref

import pytest

import graphweld as gw
from graphweld.backends.cpu import system


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "250000 100000"}, [2.5]),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, [4, 0.5]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/unseen\n0::/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("", {}, []),
    ],
)
def test_quotas_of_both_versions_of_control_groups(tmp_path, groups, files, quotas):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    assert list(system.cpu_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 6), ([8], 6), ([4, 2.5], 2), ([0.1], 1)])
def test_the_tightest_limit_on_cores_holds(monkeypatch, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(system, "cpu_quotas", lambda: quotas)
    assert system.usable_cores() == cores


@pytest.mark.parametrize(("size", "alignment"), [(0, mmap.PAGESIZE), (5, mmap.PAGESIZE), (3_000_001, 2 << 20)])
def test_memory_is_zeroed_aligned_and_writable(size, alignment):
    memory = system.allocate(size)
    assert memory.shape == (size,) and memory.ctypes.data % alignment == 0 and not memory.any()
    memory[:] = 1
    assert memory.sum() == size


def test_memory_is_unmapped_when_dropped():
    memory = system.allocate(1 << 20)
    mapping = weakref.ref(memory.base.base.obj)
    del memory
    assert mapping() is None


@pytest.mark.parametrize("size", [1 << 60, 1 << 70])
def test_too_much_memory_is_an_error(size):
    with pytest.raises(gw.Error, match="not enough memory"):
        system.allocate(size)
