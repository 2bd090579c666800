import pytest

import nbdist


@pytest.fixture(scope="package")
def warm_pair():
    with nbdist.start(nproc=2, device="cpu", preload="torch._dynamo") as cluster:
        yield cluster
