"""nbdist and its peers, each driven the way its users would, through a real kernel."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from live_kernel import Kernel

ALL_REDUCE = "x = torch.ones(1); dist.all_reduce(x); assert x.item() == {ranks}"
# What the peers leave to the user.
OWN_GROUP = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank={rank}, world_size={ranks})
"""
FAIR = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@dataclass
class Running:
    kernel: Kernel
    start_s: float  # to the end of the first all_reduce
    header: str  # the line that sends a cell to the ranks

    def time(self, code: str) -> float:
        return timed(self.kernel, self.header + code)

    def processes(self) -> list[psutil.Process]:
        family = [self.kernel.process, *self.kernel.process.children(recursive=True)]
        return [each for each in family if each.status() != psutil.STATUS_ZOMBIE]


def timed(kernel: Kernel, *cells: str) -> float:
    began = time.perf_counter()
    for cell in cells:
        kernel.run(cell)
    return time.perf_counter() - began


def pss_mib(processes: list[psutil.Process]) -> float:
    return sum(each.memory_full_info().pss for each in processes) / 2**20


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def nbdist(ranks: int) -> Iterator[Running]:
    with Kernel() as kernel:
        first = f"%%distributed --nproc {ranks} --device cpu\n{ALL_REDUCE.format(ranks=ranks)}"
        yield Running(kernel, timed(kernel, "%load_ext nbdist", first), "%%distributed\n")
        kernel.run("%nbdist stop")


@contextlib.contextmanager
def ipyparallel(ranks: int) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as home, Kernel(env={**FAIR, "IPYTHONDIR": home}) as kernel:
        start = (
            "import ipyparallel\n"
            f"cluster = ipyparallel.Cluster(n={ranks}, log_level=40)\n"
            "client = cluster.start_and_connect_sync(activate=True)\n"
            f"client[:].scatter('rank', range({ranks}), flatten=True, block=True)"
        )
        group = OWN_GROUP.format(port=free_port(), rank="rank", ranks=ranks)
        try:
            first = f"%%px\n{group}{ALL_REDUCE.format(ranks=ranks)}"
            yield Running(kernel, timed(kernel, start, first), "%%px\n")
        finally:
            kernel.run("cluster.stop_cluster_sync()")


@contextlib.contextmanager
def jupyter_distributed(ranks: int) -> Iterator[Running]:
    """It is a kernel, so its clock starts at the launch, less that of a plain kernel."""
    began = time.perf_counter()
    with Kernel():
        plain_launch = time.perf_counter() - began
    env = {
        **FAIR,
        "JUPYTER_DISTRIBUTED_WORLD_SIZE": str(ranks),
        "JUPYTER_DISTRIBUTED_BASE_KERNEL": "python3",
    }
    group = OWN_GROUP.format(port=free_port(), rank='int(os.environ["RANK"])', ranks=ranks)
    began = time.perf_counter()
    with Kernel(env=env, module="jupyter_distributed.kernel") as kernel:
        kernel.run(group + ALL_REDUCE.format(ranks=ranks))
        yield Running(kernel, time.perf_counter() - began - plain_launch, "")


@contextlib.contextmanager
def torchrun(ranks: int, then: str) -> Iterator[tuple[float, subprocess.Popen[str]]]:
    """A script that waits for `go_on` after its first all_reduce, and the time to that."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(
            "import os, time, torch, torch.distributed as dist\n"
            "dist.init_process_group('gloo'); rank = dist.get_rank()\n"
            f"{ALL_REDUCE.format(ranks=ranks)}\n"
            "if not rank: print('ready', flush=True)\n"
            "while not os.path.exists(__file__ + '.go'): time.sleep(0.2)\n"
            f"{then}\n"
            "time.sleep(3600)"
        )
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", str(script)]
        began = time.perf_counter()
        with subprocess.Popen(
            command,
            env={**os.environ, **FAIR},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as process:
            try:
                assert process.stdout.readline() == "ready\n"
                yield time.perf_counter() - began, process
            finally:
                process.terminate()


def go_on(process: subprocess.Popen[str]) -> float:
    """Let torchrun's script run its second part, and give the number that it prints."""
    Path(f"{process.args[-1]}.go").touch()
    return float(process.stdout.readline())
