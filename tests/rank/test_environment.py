import os
import signal

import pytest
from disorder import assert_kept, assert_recovers
from hanging import HEALED, TRAINING, assert_sums_are_right, failure, pids
from live_kernel import wait_until

CHANGES = {
    "set": """
os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="none", RANK="7", WORLD_SIZE="9")
os.environ.update(LOCAL_RANK="x", GLOO_SOCKET_IFNAME="eth9", NCCL_SOCKET_IFNAME="eth9")
os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_NCCL_ASYNC_ERROR_HANDLING="1", TMPDIR="/none")
os.environ.update(TORCH_DIST_INIT_BARRIER="x", GLOO_DEVICE_TRANSPORT="none")""",
    "cleared": "os.environ.clear()",
    "in C": "os.putenv('GLOO_SOCKET_IFNAME', 'eth9'); os.putenv('GLOO_DEVICE_TRANSPORT', 'none')",
    "paths": """
import tempfile
with tempfile.TemporaryDirectory() as folder: os.chdir(folder)
sys.path.clear(); os.umask(0o777)""",
}
READ = "dict(os.environ), subprocess.check_output('/usr/bin/env', text=True).split('\\n')"


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_environment_changes_no_heal_and_stays(ranks, change):
    ranks.run(f"import subprocess\n{CHANGES[change]}\nbefore = {READ}")
    assert_recovers(ranks)
    ranks.run("if rank == 0: dist.send(x, 1)\nif rank == 1: dist.recv(x, 0)", timeout=99)
    assert "Rank 2 was replaced" in failure(ranks, "if rank == 2: os._exit(3)\ndist.barrier()")
    assert_sums_are_right(ranks)
    ranks.run(
        f"after = {READ}\nassert (after[0], set(after[1])) == (before[0], set(before[1]))",
        ranks=[0, 1],
    )


@pytest.mark.parametrize("backend", ["auto", "none"])
def test_the_setup_of_the_ddp_tutorial_costs_nothing(restarted, backend, free_port):
    ranks = restarted(backend)
    setup = (
        f"os.environ['MASTER_ADDR'], os.environ['MASTER_PORT'] = 'localhost', '{free_port}'\n"
        "name = 'nccl' if device.type == 'cuda' else 'gloo'\n"
        "dist.init_process_group(name, rank=rank, world_size=world_size)\n"
    )
    ranks.run(setup + "dist.all_reduce(x.clone()); dist.destroy_process_group()", timeout=99)
    ranks.run(setup, timeout=99)
    assert_recovers(ranks)
    ranks.run(f"assert os.environ['MASTER_PORT'] == '{free_port}'")


def test_new_numbers_reach_the_variables_that_the_user_has_left_alone(cluster):
    cluster.run(
        "import os, nbdist; from nbdist.rank import environment, setup\n"
        "os.environ['MASTER_PORT'] = 'mine'\n"
        "setup.assign_rank({'MASTER_PORT': '5', 'WORLD_SIZE': '4'}, 'cpu', 'gloo')\n"
        "assert (os.environ['MASTER_PORT'], os.environ['WORLD_SIZE']) == ('mine', '4')\n"
        "assert (environment.store_address()[1], nbdist.context().world_size) == (5, 4)"
    )


def test_the_defaults_of_torch_and_of_sockets_change_no_heal(ranks):
    ranks.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    ranks.run(
        "import socket; socket.setdefaulttimeout(0.001)\n"
        "import threading, warnings; threading.stack_size(2**15); warnings.simplefilter('error')\n"
        "torch.set_default_device('meta'); torch.set_default_dtype(torch.bfloat16)\n"
        "torch.use_deterministic_algorithms(True)\n"
        "inference = torch.inference_mode(); inference.__enter__()"
    )
    os.kill(pids(ranks)[2], signal.SIGKILL)
    wait_until(lambda: "dead" in ranks.status().ranks[2].state)
    assert "Rank 2 was replaced" in ranks.heal()
    ranks.run("pass")
    ranks.refill("x", "model", "optimizer", rank=0)
    assert HEALED in failure(ranks, "if rank == 0: dist.all_reduce(x.clone())")
    assert_kept(ranks)
    ranks.run(
        "assert torch.empty(1).is_meta and torch.is_inference_mode_enabled()\n"
        "inference.__exit__(None, None, None)\n"
        "torch.set_default_device(None); torch.set_default_dtype(torch.float32)",
        ranks=[0, 1],
    )
    ranks.run(
        TRAINING + "train(model, optimizer, range(3)); assert_replicas_equal(model)", timeout=99
    )
