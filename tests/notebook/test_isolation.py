from live_kernel import Kernel


def test_the_kernel_never_imports_torch(new_kernel):
    new_kernel.run(
        "%%distributed --nproc 2 --device cpu\nprint(torch.ones(1)); y = 1; torch.ones(1)"
    )
    new_kernel.fail("%%distributed\ntorch.ones(1) @ torch.ones(2)")
    new_kernel.run("%nbdist pull y\n%nbdist push y\n%nbdist status\n%nbdist help")
    new_kernel.run("import sys; assert 'torch' not in sys.modules")


def test_nothing_of_the_kernel_leaks_into_the_ranks(tmp_path):
    folder = tmp_path / "my notebooks"
    (folder / "lib").mkdir(parents=True)
    (folder / "beside.py").write_text("WHERE = 'beside'")
    (folder / "lib/added.py").write_text("WHERE = 'added'")
    (folder / "lib/colorsys.py").write_text("raise RuntimeError('comes after the standard one')")
    stale = {
        "RANK": "7",
        "WORLD_SIZE": "99",
        "MASTER_ADDR": "stale.invalid",
        "MASTER_PORT": "1",
        "TORCHELASTIC_ERROR_FILE": "/stale",
        "OMPI_COMM_WORLD_RANK": "5",
        "GLOO_SOCKET_IFNAME": "stale0",
        "MPLBACKEND": "TkAgg",
        "OMP_PROC_BIND": "true",
    }
    with Kernel(cwd=folder, env=stale) as kernel:
        kernel.run("import torch; secret = torch.ones(500, 500) @ torch.ones(500, 500)")
        kernel.run("%load_ext nbdist")
        (folder / "selectors.py").write_text("raise RuntimeError('shadows the standard library')")
        kernel.run("%nbdist start --nproc 2 --device cpu")
        kernel.run("import sys; sys.path.append('lib')")
        cell = kernel.run(
            "%%distributed\n"
            "import os, colorsys, beside, added, matplotlib.pyplot as plt\n"
            "assert os.environ['RANK'] == str(rank) and 'secret' not in dir()\n"
            "assert not {'TORCHELASTIC_ERROR_FILE', 'OMPI_COMM_WORLD_RANK'} & set(os.environ)\n"
            "masks = [None] * 2; dist.all_gather_object(masks, os.sched_getaffinity(0))\n"
            "assert os.cpu_count() == 1 or not masks[0] & masks[1]\n"
            "print(os.getcwd(), beside.WHERE, added.WHERE, world_size)\n"
            "plt.plot([1, 2]);"
        )
    assert cell.stdout.startswith(f"[ranks 0-1] {folder} beside added 2\n")
    assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
