"""New ranks on each backend, for tests that leave a process in disorder."""

import socket

import pytest

import nbdist


@pytest.fixture(scope="session")
def warm_gpu_cluster():
    with nbdist.start(nproc=3, device="cuda", share_gpus=True) as cluster:
        yield cluster


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def restarted(request):
    """Gives a function that makes three new ranks, each with a tensor `x`."""
    cluster = request.getfixturevalue(
        "warm_gpu_cluster" if request.param == "nccl" else "warm_cluster"
    )

    def restart(backend="auto"):
        cluster.restart(nproc=3, backend=backend)
        cluster.run("import os, resource, signal, sys, time\nx = torch.ones(4, device=device)")
        return cluster

    return restart


@pytest.fixture
def ranks(restarted):
    return restarted()


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
