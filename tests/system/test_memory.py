from nbdist.system.memory import free_memory


def test_free_memory_heeds_the_limit_of_the_job(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {
        "self": "0::/job/step",
        "job/step/memory.max": "max",
        "job/step/memory.current": "10",
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 600\ninactive_file 60\nactive_file 40",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path, tmp_path / "self") == 400
