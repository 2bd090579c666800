def test_a_preset_starts_the_cluster_and_status_names_each_source(new_kernel, tmp_path):
    file = tmp_path / "nbdist.toml"
    text = 'device = "cpu"\n[presets.two]\nnproc = 2\nthreads = 2\nenv = { A = "old" }\n'
    file.write_text(text + "[presets.one]\nnproc = 1\n")
    said = "import os; print(world_size, torch.get_num_threads(), os.environ['A'])"
    for line in ("--preset two --threads 1", "--preset two", ""):
        assert "[ranks 0-1] 2 1 old" in new_kernel.run(f"%%distributed {line}\n{said}").text

    status = new_kernel.run("%nbdist status").text
    assert f"--device cpu  ({file})" in status
    assert f"--nproc 2  (preset two in {file})" in status
    assert "--threads 1  (flag)" in status

    assert "has --nproc 2" in new_kernel.fail("%%distributed --preset one\npass").error
    file.write_text(text.replace("old", "new"))
    new_kernel.run("%nbdist restart")
    assert "[ranks 0-1] 2 1 new" in new_kernel.run(f"%%distributed\n{said}").text
