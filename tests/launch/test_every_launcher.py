"""One suite of behaviours, run against every launcher."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest
import zmq
from joining import Joining
from live_kernel import is_gone, wait_until
from ssh_hosts import ssh_hosts  # noqa: F401

import nbdist

SUM = "x = torch.tensor([float(rank)]); dist.all_reduce(x); total = x.item()"
# A node that knows only its own name, as loopback, and cannot see the head's files.
AWKWARD = 'mount --bind "$0" /etc/hosts; mount -t tmpfs -o ro none "$1"; shift; exec "$@"'
OPTIONS = {"nproc": 2, "device": "cpu"}


@pytest.fixture(scope="module", params=["local", "slurm", "ssh", "external"])
def launched(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        if request.param == "local":
            cluster = nbdist.start(nproc=4, device="cpu")
        elif request.param == "slurm":
            request.getfixturevalue("slurm")
            cluster = nbdist.start(nnodes=2, **OPTIONS)
        elif request.param == "ssh":
            request.getfixturevalue("ssh_hosts")
            cluster = nbdist.start(hosts="node1,second", **OPTIONS)
        else:
            slurm = request.getfixturevalue("slurm")
            folder = tmp_path_factory.mktemp("join")
            joining = stack.enter_context(Joining(folder, nnodes=2, **OPTIONS))
            heads_files = json.loads(joining.file.read_text())["scratch"]
            for host in ("node1", "node2"):
                (folder / host).write_text(f"127.0.0.1 localhost\n127.0.1.1 {host}\n")
                apart = ["unshare", "--mount", "sh", "-ec", AWKWARD, folder / host, heads_files]
                joining.run(*slurm.on(host, *apart, *joining.command))
            cluster = joining.cluster
        assert cluster.status().launcher == request.param
        yield stack.enter_context(cluster)


@pytest.fixture
def ranks(launched):
    launched.restart()
    return launched


def test_ranks_are_numbered_node_by_node_and_add_up(ranks):
    ranks.run(
        f"{SUM}\nimport os, socket\nhost = socket.gethostname()\n"
        "told = [int(os.environ[n]) for n in ('GROUP_RANK', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE')]"
    )
    totals, hosts, told = ranks.pull("total", "host", "told")
    assert totals == [6.0] * 4
    nodes = list(dict.fromkeys(hosts))
    assert len(nodes) == (1 if ranks.status().launcher == "local" else 2)
    each = 4 // len(nodes)
    assert told == [[rank // each, rank % each, each] for rank in range(4)]
    assert hosts == [nodes[rank // each] for rank in range(4)]


def test_a_warning_to_one_agent_saves_the_variables_of_all_nodes(ranks, tmp_path):
    try:
        ranks.restart(autosave=tmp_path / "run")
        ranks.run("x = rank")
        psutil.Process(ranks.status().ranks[3].pid).parent().parent().send_signal(signal.SIGUSR1)
        wait_until(lambda: ranks.status().save, "the save")
    finally:
        ranks.restart(autosave="off")
    ranks.load(tmp_path / "run")
    assert ranks.pull("x") == [0, 1, 2, 3]


def test_output_is_folded_and_an_error_names_its_rank(ranks, capsys):
    with pytest.raises(nbdist.RankError) as raised:
        ranks.run("print('same')\nassert rank != 3, 'not three'")
    assert raised.value.ranks == (3,)
    assert "[ranks 0-3] same" in capsys.readouterr().out


def test_a_hang_is_judged_and_healed(ranks):
    ranks.push(kept=7)
    with pytest.raises(nbdist.RankError, match="all_reduce"):
        ranks.run("if rank != 3: dist.all_reduce(torch.ones(1))")
    ranks.run(SUM)
    assert ranks.pull("total", "kept") == ([6.0] * 4, [7] * 4)


def test_a_dead_rank_is_replaced_on_its_node(ranks):
    before = [rank.host for rank in ranks.status().ranks]
    with pytest.raises(nbdist.RankError, match="Rank 2 was killed by SIGKILL"):
        ranks.run(f"import os\nif rank == 2: os.kill(os.getpid(), 9)\n{SUM}")
    ranks.run(SUM)
    assert ranks.pull("total") == [6.0] * 4
    assert [rank.host for rank in ranks.status().ranks] == before


def test_the_client_reaches_every_rank_and_status_lists_exactly_the_open_ports(ranks):
    assert ranks.client[:].pull("rank", block=True) == [0, 1, 2, 3]
    status = ranks.status(detailed=True)
    actual = really_open(status)
    listed = {(at.address, at.port, at.pid) for at in status.listening}
    assert {(address, port) for address, port, _ in listed} == actual.keys()
    assert all(pid in actual[address, port] for address, port, pid in listed)
    assert {at.process for at in status.listening} >= {"head", "store", "rank 3"}
    assert all(at.process == "srun" for at in status.listening if at.address in ("0.0.0.0", "::"))


def test_a_client_without_the_secret_gets_nothing_in_or_out(ranks, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    status = ranks.status(detailed=True)
    ports = [at for at in status.listening if at.process == "head" and ":" not in at.address]
    assert len(ports) >= 2
    with zmq.Context() as context:
        for at in ports:
            with context.socket(zmq.DEALER) as stranger:
                stranger.linger = 0
                events = stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED)
                stranger.connect(f"tcp://{at.address}:{at.port}")
                with contextlib.suppress(zmq.Again):  # it may have been refused already
                    stranger.send_pyobj(Payload(), zmq.NOBLOCK)
                ranks.run("print('secret')")
                assert events.poll(60_000)
                assert not stranger.poll(0)
                stranger.disable_monitor()
                events.close()
    assert not (tmp_path / "ran").exists()


def test_stop_leaves_no_process(ranks):
    status = ranks.status(detailed=True)
    processes = family(status)
    ranks.stop()
    wait_until(lambda: all(map(is_gone, processes)), "the processes to end", 15)


def family(status):
    """The head, the agents and all below them. The test bed's nodes share our process table."""
    agents = {psutil.Process(rank.pid).parent().parent() for rank in status.ranks}
    head = psutil.Process(next(at.pid for at in status.listening if at.process == "head"))
    return {each for top in (head, *agents) for each in (top, *top.children(recursive=True))}


def really_open(status):
    """According to ss, in each machine's network."""
    pids, found = {process.pid for process in family(status)}, {}
    for pid in {os.getpid(), *(rank.pid for rank in status.ranks)}:
        command = ["ss", "-Hltnp"]
        if status.launcher != "local":
            command = ["nsenter", f"--target={pid}", "--net", *command]
        for line in subprocess.check_output(command, text=True).splitlines():
            address, _, port = line.split()[3].rpartition(":")
            owners = {int(part.partition(",")[0]) for part in line.split("pid=")[1:]}
            if owners & pids:
                found[address.strip("[]"), int(port)] = owners
    return found
