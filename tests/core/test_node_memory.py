import pytest

from prorata_core.node_memory import NodeMemory

MACHINE = {"proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 600 kB\nHugePages_Total: 0\n"}
V2 = {
    "sys/fs/cgroup/memory.current": "5000\n",
    "sys/fs/cgroup/memory.stat": "anon 2000\ninactive_file 1000\nactive_file 500\n",
}
V1 = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000\ntotal_active_file 500\n",
}
CASES = {
    "a machine": ({}, (1000 << 10, 400 << 10)),
    "a pod with no limit": (V2 | {"sys/fs/cgroup/memory.max": "max\n"}, (1000 << 10, 400 << 10)),
    "a pod": (V2 | {"sys/fs/cgroup/memory.max": "8000\n"}, (8000, 3500)),
    "a pod under cgroup v1": (V1, (8000, 3500)),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_the_memory_of(tmp_path, files, expected):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert NodeMemory.read(tmp_path) == expected
