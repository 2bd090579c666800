"""Three ranks on each backend. GPUs take seconds to start, so their ranks are healed, not new."""

import pytest
from hanging import PRELOAD, READY

import nbdist


@pytest.fixture(scope="session")
def warm_gloo():
    with nbdist.start(nproc=3, device="cpu", preload=PRELOAD) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def warm_nccl():
    with nbdist.start(nproc=3, device="cuda", share_gpus=True, preload=PRELOAD) as cluster:
        yield cluster


@pytest.fixture
def gloo(warm_gloo):
    warm_gloo.restart()
    warm_gloo.run(READY)
    return warm_gloo


@pytest.fixture
def nccl(warm_nccl, request):
    failed = request.session.testsfailed
    warm_nccl.run(READY)
    yield warm_nccl
    if request.session.testsfailed > failed:
        warm_nccl.restart()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    return request.getfixturevalue(request.param)
