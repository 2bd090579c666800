"""--hosts, against a real sshd."""

import psutil
import pytest
from live_kernel import is_gone, wait_until
from ssh_hosts import ssh_hosts  # noqa: F401

import nbdist

pytestmark = pytest.mark.usefixtures("ssh_hosts")


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ("wrong-key", "it refused your keys"),
        ("unknown-key", "its host key is not known"),
        ("no-sshd", "it refused the connection"),
    ],
)
def test_a_failed_login_names_the_host_and_the_cause(host, cause):
    with pytest.raises(nbdist.StartError, match=f"Cannot log in to {host}: {cause}"):
        nbdist.start(hosts=[host], nproc=1)


def test_a_missing_python_is_named_with_its_host():
    with pytest.raises(nbdist.StartError, match=r"(?s)did not start on node2.*/no/python"):
        nbdist.start(hosts="node2", python="/no/python")


def test_python_is_not_blamed_for_a_head_that_cannot_be_reached():
    with pytest.raises(nbdist.StartError, match="node2 could not reach the head") as raised:
        nbdist.start(hosts="node2", interface="lo")
    assert "Python 3.10" not in str(raised.value)


def test_remote_ranks_end_with_a_killed_head(new_kernel):
    setup = """--setup "export SAID='a \\"b\\"; c'" """
    cell = new_kernel.run(
        f"%%distributed --hosts node2 --nproc 1 {setup}\n"
        "import os; print(os.getpid(), os.environ['SAID'])"
    )
    _, _, pid, said = cell.stdout.splitlines()[-1].split(" ", 3)
    assert said == 'a "b"; c'
    rank = psutil.Process(int(pid))
    processes = [rank, *rank.parents()[:2]]
    for process in new_kernel.process.children():
        process.kill()
    wait_until(lambda: all(map(is_gone, processes)), "the node's processes to end", 30)
