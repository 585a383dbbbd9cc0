"""A container's limits, read from made-up cgroup files."""

from types import SimpleNamespace

import pytest

from manylora.spec import resources

GIB = 2**30
V2 = {
    "pod/memory.max": 8 * GIB,
    "pod/memory.current": 7 * GIB,
    "pod/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {4 * GIB}",
    "pod/cpu.max": "250000 100000",
    "pod/server/memory.max": "max",
    "pod/server/memory.current": 7 * GIB,
    "pod/server/cpu.max": "max 100000",
}
V1_IN_DOCKER = {
    "memory/memory.limit_in_bytes": 8 * GIB,
    "memory/memory.usage_in_bytes": 7 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * GIB}",
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
}
V1_WITHOUT_LIMITS = V1_IN_DOCKER | {
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "cpu/cpu.cfs_quota_us": -1,
}
V1_MEMBERSHIP = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/"
CONTAINER = (8 * GIB, 6 * GIB, 3)
MACHINE = (512 * GIB, 400 * GIB, 96)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/server", V2, CONTAINER),
        ("0::/", {name[4:]: text for name, text in V2.items()}, CONTAINER),
        ("0::/elsewhere", V2, MACHINE),
        (V1_MEMBERSHIP, V1_IN_DOCKER, CONTAINER),
        (V1_MEMBERSHIP, V1_WITHOUT_LIMITS, MACHINE),
        (None, {}, MACHINE),
    ],
    ids=["v2", "v2 in a namespace", "v2 beside a limit", "v1", "v1 without limits", "no Linux"],
)
def test_the_lowest_limit_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(resources, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    memory = SimpleNamespace(total=MACHINE[0], available=MACHINE[1])
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("os.cpu_count", lambda: MACHINE[2])
    found = resources.total_memory(), resources.available_memory(), resources.usable_cores()
    assert found == expected


def test_nothing_else_asks_for_the_whole_machine():
    package = resources.Path(resources.__file__).parents[1]
    asking = [
        path.name
        for path in package.rglob("*.py")
        if "virtual_memory" in path.read_text() or "cpu_count" in path.read_text()
    ]
    assert asking == ["resources.py"]
