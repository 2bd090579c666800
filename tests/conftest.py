import functools
import os
import subprocess
import sys

import hypothesis
import pytest
from live_kernel import Kernel
from testbed import slurm  # noqa: F401

import nbdist

# No test is timed, so a busy machine fails none.
hypothesis.settings.register_profile(
    "untimed",
    hypothesis.settings.default,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("untimed")


@functools.cache
def gpu_count():
    # In a child, so that the tests' own process never touches a GPU.
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(probe, capture_output=True, check=True).stdout)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs all that the tests need, so there only a missing GPU excuses a test."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"CI does not allow a skip: {report.longrepr[-1]}"
    return report


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if gpu_count() < needed:
            pytest.skip(f"needs {needed} GPU{'s' * (needed > 1)}")


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keeps the developer's nbdist.toml and kept clusters out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def warm_cluster():
    with nbdist.start(nproc=3, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def cluster(warm_cluster):
    """Three empty ranks on the CPU. A restart is only a fork, so each test gets new ones."""
    warm_cluster.restart(nproc=3, backend="auto")
    return warm_cluster


@pytest.fixture(scope="session")
def warm_kernel(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run("%load_ext nbdist")
        yield kernel


@pytest.fixture
def kernel(warm_kernel):
    """A real kernel with the extension loaded and three empty ranks on the CPU."""
    warm_kernel.run("%nbdist restart --nproc 3 --device cpu --backend auto")
    return warm_kernel


@pytest.fixture
def new_kernel(tmp_path):
    """A kernel of its own in tmp_path, with the extension loaded and no cluster."""
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run("%load_ext nbdist")
        yield kernel
