import ipyparallel
import pytest

import nbdist


def test_the_ranks_are_ipyparallel_engines(cluster):
    cluster.run("y = 10 * rank")
    client = cluster.client
    assert isinstance(client, ipyparallel.Client)
    assert client.ids == [0, 1, 2]
    assert cluster.client is client
    assert client[:]["y"] == [0, 10, 20]
    assert client.load_balanced_view().map_sync(abs, [-1, -2]) == [1, 2]

    executed = client[:].execute("z = torch.ones(1); dist.all_reduce(z); print(rank)", block=True)
    executed.wait_for_output()
    assert executed.stdout == ["0\n", "1\n", "2\n"]
    with pytest.raises(ipyparallel.RemoteError, match="ZeroDivisionError"):
        client[1].apply_sync(divmod, 1, 0)
    assert cluster.run("print(z.item(), y)").stdout == ["3.0 0\n", "3.0 10\n", "3.0 20\n"]

    cluster.restart(nproc=2)
    assert cluster.client[:]["world_size"] == [2, 2]


def test_a_refused_restart_keeps_the_client_and_a_failed_one_closes_it():
    with nbdist.start(nproc=1, device="cpu") as cluster:
        view = cluster.client[:]
        with pytest.raises(nbdist.Error):
            cluster.restart(bind="60000")
        assert view["rank"] == [0]
        with pytest.raises(nbdist.StartError):
            cluster.restart(env={"GLOO_SOCKET_IFNAME": "nope0"})
        with pytest.raises(RuntimeError, match="closed"):
            view.execute("pass", block=False)
