import pytest
from machines import write

from nbdist.system.cgroups import free_memory

V2 = {
    "job/step/memory.max": "max",
    "job/step/memory.current": "10",
    "job/memory.max": "1000",
    "job/memory.current": "700",
    "job/memory.stat": "anon 600\ninactive_file 60\nactive_file 40",
}
V1 = {
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "active_file 1\ntotal_inactive_file 60\ntotal_active_file 40",
}


@pytest.mark.parametrize(
    "membership, files", [("0::/job/step", V2), ("5:cpu,cpuacct:/\n4:memory:/job/step", V1)]
)
def test_free_memory_heeds_the_limit_of_the_job(tmp_path, membership, files):
    write(tmp_path, "proc/self/cgroup", membership)
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup", name, text)
    assert free_memory(tmp_path) == 400
