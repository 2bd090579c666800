"""Where nodes and ranks meet, beside what torchrun does with the same flags."""

import json
import socket
import subprocess
import sys

import pytest
from joining import Joining

import nbdist
from nbdist.head.startup.addresses import candidates
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.handshake import Handshake
from nbdist.system.network import Address

TOLD = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
ONE = {"nproc": 1, "device": "cpu"}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def told_by_nbdist(cluster):
    cluster.run(f"import os; told = [os.environ[name] for name in {TOLD}]; dist.barrier()")
    return cluster.pull("told", rank=0)


def told_by_torchrun(**options):
    flags = [f"--{name}" + ("" if v is True else f"={v}") for name, v in options.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags, "--no-python"]
    return subprocess.check_output([*torchrun, "printenv", *TOLD], text=True).split()


def listener(cluster, purpose):
    [found] = [at for at in cluster.status(detailed=True).listening if purpose in at.purpose]
    return found.address, found.port, found.source


def test_with_static_the_endpoint_is_the_store_as_in_torchrun():
    port, other = free_ports(2)
    options = {"rdzv_endpoint": f"localhost:{port}", "rdzv_id": "run7"}
    # torchrun throws the second port away without a word.
    theirs = told_by_torchrun(**options, master_port=other)
    with pytest.raises(nbdist.OptionError, match="the endpoint is the ranks' store"):
        nbdist.start(**options, master_port=other)
    with nbdist.start(**options, **ONE) as cluster:
        assert told_by_nbdist(cluster) == theirs == ["localhost", str(port), "run7"]
        assert listener(cluster, "store") == ("127.0.0.1", port, "--rdzv-endpoint (flag)")


def test_with_c10d_the_store_is_a_second_port():
    port, master = free_ports(2)
    options = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{port}"}
    assert told_by_torchrun(**options, master_port=master)[1] != str(master)
    with nbdist.start(**options, **ONE) as cluster:
        assert listener(cluster, "rendezvous") == ("127.0.0.1", port, "--rdzv-endpoint (flag)")
        _, free, source = listener(cluster, "store")
        assert (told_by_nbdist(cluster)[1], source) == (str(free), "automatic")
        cluster.restart(master_port=master)
        assert told_by_nbdist(cluster)[1] == str(master)


def test_standalone_is_on_loopback_and_honours_the_port_that_torchrun_drops():
    [port] = free_ports(1)
    assert told_by_torchrun(standalone=True, master_port=port)[1] != str(port)
    with nbdist.start(standalone=True, master_port=port, **ONE) as cluster:
        assert told_by_nbdist(cluster)[:2] == ["127.0.0.1", str(port)]
        assert {at.address for at in cluster.status(detailed=True).listening} == {"127.0.0.1"}


def test_nodes_and_ranks_meet_over_ipv6(tmp_path):
    options = {"rdzv_backend": "c10d", "rdzv_endpoint": "[::1]:0", "master_addr": "::1"}
    with Joining(tmp_path, nproc=2, device="cpu", **options) as joining:
        assert [host for host, _ in json.loads(joining.file.read_text())["addresses"]] == ["::1"]
        joining.join()
        assert told_by_nbdist(joining.cluster)[0] == "::1"
        assert listener(joining.cluster, "store")[0] == "::1"


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_taken_port_is_named(backend):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(nbdist.StartError, match=f"{endpoint} .* already in use"):
            nbdist.start(rdzv_backend=backend, rdzv_endpoint=endpoint, **ONE)


def test_an_address_of_another_machine_is_named(slurm):
    with pytest.raises(nbdist.StartError, match=r"node1 \(10\..*\), which is not an address of"):
        nbdist.start(rdzv_backend="c10d", rdzv_endpoint="node1")


def test_a_name_that_does_not_resolve_is_named(slurm):
    with pytest.raises(nbdist.StartError, match=r"node99, which does not resolve on node\d"):
        nbdist.start(launcher="slurm", master_addr="node99", **ONE)  # the nodes have no DNS to ask


def test_a_missing_interface_is_named():
    with pytest.raises(nbdist.StartError, match=r"(?s)no interface ib9.*127.0.0.1 \(lo\)"):
        nbdist.start(interface="ib9", **ONE)


def test_a_store_that_other_nodes_cannot_reach_is_named(slurm):
    with pytest.raises(nbdist.StartError, match=r"node\d could not reach the store .* 127.0.0.1:"):
        nbdist.start(nnodes=2, master_addr="127.0.0.1", **ONE)


def test_nodes_pass_over_a_network_that_does_not_connect_them(slurm):
    # Each node gets a fast-looking cable with both ends in itself, in a subnet that both have.
    hosts = ("node1", "node2")
    try:
        for number, host in enumerate(hosts, 1):
            for step in (
                "link add dead0 type veth peer name dead1",
                f"addr add 10.213.58.{number}/24 dev dead0",
                "link set dead1 up",
                "link set dead0 up",
            ):
                slurm.run(*slurm.on(host, "ip", *step.split()))
        options = {"nnodes": 2, "slurm_arg": "--nodelist=node1,node2", **ONE}
        with nbdist.start(**options) as cluster:
            assert [node.address for node in cluster.status().nodes] == [*map(slurm.address, hosts)]
            with pytest.raises(nbdist.StartError, match=r"could not reach node\d at 10.213.58.\d:"):
                cluster.restart(interface="dead0")
    finally:
        for host in hosts:
            subprocess.run(slurm.on(host, "ip", "link", "del", "dead0"))


def test_between_clones_the_fastest_shared_network_comes_first_and_dockers_bridge_never():
    def node(number):
        addresses = (
            Address("lo", "127.0.0.1", "127.0.0.0/8"),
            Address("docker0", "172.17.0.1", "172.17.0.0/16", 400_000),
            Address("own", f"192.168.{number}.1", f"192.168.{number}.0/24", 400_000),
            Address("eth0", f"10.0.0.{number}", "10.0.0.0/24", 1000),
            Address("ib0", f"10.1.0.{number}", "10.1.0.0/24", 200_000),
        )
        return Handshake("ubuntu", 1, "", "", "", addresses=addresses, own_ip=f"10.0.0.{number}")

    order = candidates(node(1), [node(1), node(2)], ClusterOptions())
    assert [address.interface for address in order] == ["ib0", "eth0", "own"]
