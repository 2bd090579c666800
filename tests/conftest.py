import functools
import os
import subprocess
import sys
from importlib.metadata import version

import hypothesis
import pytest
from live_kernel import Kernel
from packaging.version import Version
from testbed import slurm  # noqa: F401
from tiers import pytest_collection_modifyitems, pytest_runtest_protocol  # noqa: F401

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


def is_excused(item, reason):
    """CI installs all that the tests need, but for a GPU and what an old torch lacks."""
    if item.get_closest_marker("gpu"):
        return not gpu_count()
    return "this torch" in reason and Version(version("torch")) < Version("2.13")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "an xfail"
        if not is_excused(item, reason):
            report.outcome = "failed"
            report.longrepr = f"CI does not allow a skip: {reason}"
    return report


def pytest_runtest_setup(item):
    # One is enough: tests that want more ranks than there are GPUs pass share_gpus=True.
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a GPU: `make test-gpu` simulates some")


@pytest.fixture(scope="session")
def dumps_folder(pytestconfig):
    """Where the flight recorder's dumps are kept, to compare real GPUs with simulated ones."""
    root = pytestconfig.rootpath / (os.environ.get("NBDIST_DUMPS") or "dumps")
    kind = "simulated" if "GPU_TESTBED_STATE" in os.environ else "real"
    folder = root / f"torch-{Version(version('torch')).public}" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
