"""No message can end the head. If it ends all the same, the user is told why."""

import contextlib
import dataclasses
import inspect
import os
import pickle
import pkgutil
import random
import sys
from pathlib import Path

import faults_in_head
import psutil
import pytest
import zmq
from joining import Joining
from live_kernel import PATIENCE, wait_until

import nbdist
import nbdist.head
from nbdist.head.api import on_head
from nbdist.launch import join_file
from nbdist.options.cell import CellOptions
from nbdist.output.events import Clear, Display, Text
from nbdist.protocol import rpc, transport
from nbdist.protocol.events import AgentError, Answer, Exited, FromRanks, NodeFault, State
from nbdist.protocol.handshake import Handshake, heartbeat_identity
from nbdist.protocol.rpc import Call
from nbdist.protocol.run import RunRequest

SEED = int(os.environ.get("NBDIST_SEED", 0))
COUNT = int(os.environ.get("NBDIST_FUZZ", 600))


class Reads:
    """Is unpickled by calling this."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


WRONG_TYPE = [{1}, {frozenset()}, 1j, Path("/nowhere").parents, range(3), Ellipsis]
UNREADABLE = [Reads(sys.exit, 1), Reads(int, "x"), Reads(pkgutil.resolve_name, "nowhere:Thing")]
ANYTHING = [*WRONG_TYPE, None, -1, 0, 2**70, 0.5, float("nan"), "", "x", b"\xff", [], ["a"], {}, ()]


def garbled(rng, message):
    return rng.choice([message[: rng.randrange(len(message))], rng.randbytes(rng.randrange(40))])


def with_a_bad_field(rng, message):
    bad = dataclasses.replace(message)
    name = rng.choice(dataclasses.fields(message)).name
    if rng.random() < 0.2 and getattr(type(message), name, bad) is bad:  # it has no default
        object.__delattr__(bad, name)
    else:
        object.__setattr__(bad, name, rng.choice(WRONG_TYPE))
    return bad


def functions_of_the_head():
    for module in pkgutil.walk_packages(nbdist.head.__path__, "nbdist.head."):
        for function in vars(pkgutil.resolve_name(module.name)).values():
            if inspect.iscoroutinefunction(function) and function.__module__ == module.name:
                yield function


def bad_call(rng, functions):
    """Often with as many arguments as the function has, and always with one that fits nothing."""
    function = rng.choice(functions)
    names = list(inspect.signature(function).parameters)[rng.choice([1, 2]) :] or ["extra"]
    kwargs = {name: rng.choice(ANYTHING) for name in names}
    kwargs[rng.choice(names)] = rng.choice([*WRONG_TYPE, *UNREADABLE])
    call = Call(rpc.name_of(function), kwargs)
    return with_a_bad_field(rng, call) if rng.random() < 0.2 else call


def bad_request(rng, functions):
    call = bad_call(rng, functions)
    request = rng.choice(
        [
            call,
            rpc.bind_request(on_head.requests.begin, call, PATIENCE),
            rpc.bind_request(on_head.requests.ask_ranks, call, None, PATIENCE),
            rpc.bind_request(on_head.requests.ask_ranks, Call("os:getpid"), [99], PATIENCE),
            rpc.bind_request(on_head.requests.watch, -rng.randrange(99), 0, 0),
            rpc.bind_request(on_head.requests.attach, "token", 2**30),
            Call(rng.choice(["os:abort", "sys:exit", "nowhere:thing", "", ":"])),
            rng.choice(ANYTHING),
        ]
    )
    message = rpc.encode(rng.randrange(2**64), request)
    return garbled(rng, message) if rng.random() < 0.2 else message


def bad_message_of_an_agent(rng):
    events = [
        *(Text("stdout", "x"), Display({"text/plain": "x"}, {}, "id"), Clear(False)),
        *(State("x"), Exited(1), Answer(b"")),
    ]
    event = rng.choice([with_a_bad_field(rng, rng.choice(events)), rng.choice(ANYTHING)])
    message = rng.choice(
        [
            *[FromRanks([(rng.randrange(2), event)])] * 4,
            FromRanks([(rng.choice([[], {}, "x"]), Exited(1)), rng.choice(ANYTHING)]),
            FromRanks([(rng.randrange(2), Answer(rng.randbytes(rng.randrange(40))))]),
            with_a_bad_field(
                rng, rng.choice([FromRanks([]), NodeFault("x", 1, ""), AgentError("")])
            ),
            rng.choice([*ANYTHING, *UNREADABLE]),
            {key: rng.choice(ANYTHING) for key in ("host", "pid")}
            | {"version": nbdist.__version__},
        ]
    )
    pickled = pickle.dumps(message)
    return garbled(rng, pickled) if rng.random() < 0.2 else pickled


@contextlib.contextmanager
def client(address, keys, identity=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = int(1000 * PATIENCE)
        if identity:
            socket.routing_id = identity
        transport.connect(socket, *address, keys)
        yield socket


def error_in(reply):
    try:
        return rpc.result_of(reply).error  # of an operation
    except nbdist.Error as error:
        return error


def test_random_malformed_requests_and_events_leave_the_variables_alone(tmp_path, capsys):
    rng, functions = random.Random(SEED), list(functions_of_the_head())
    with Joining(tmp_path, nnodes="1:2", last_call=0, nproc=2, device="cpu") as joining:
        joining.join()
        cluster, config = joining.cluster, join_file.read(str(joining.file))
        cluster.run("kept = torch.full((3,), rank + 1.0)")
        pids = [rank.pid for rank in cluster.status().ranks]
        head = cluster.connection.process
        cell = cluster.run(
            f"import os, time\nprint('before')\nwhile not os.path.exists('{tmp_path}/go'):\n"
            "    time.sleep(0.05)\nprint('after')",
            background=True,
        )
        agents_port = config.addresses[0], config.keys
        with (
            client(("127.0.0.1", head.port), head.keys) as kernel,
            client(*agents_port) as stranger,
            client(*agents_port, heartbeat_identity(b"agent")) as heartbeat,
            client(*agents_port, b"agent") as agent,
        ):
            heartbeat.send(b"")
            wait_until(lambda: cluster.status() and heartbeat.poll(0, zmq.POLLOUT))
            version = nbdist.__version__
            handshake = Handshake("made-up", 1, version, version, config.cluster)
            agent.send_pyobj(handshake.to_message())
            wait_until(lambda: cluster.status().waiting == ("made-up",))

            for _ in range(COUNT):
                rng.choice([agent, agent, stranger]).send(bad_message_of_an_agent(rng))
                kernel.send_multipart(
                    [cluster.connection.token.encode(), bad_request(rng, functions)]
                )
                assert isinstance(error_in(kernel.recv()), nbdist.Error)
            agent.send_pyobj(FromRanks([(0, Text("stdout", 5)), (0, Text("stdout", "between\n"))]))
            wait_until(lambda: "between" in cluster.logs(0))

            (tmp_path / "go").touch()
            assert cell.wait().stdout == ["before\nbetween\nafter\n", "before\nafter\n"]
            assert "An event of a rank on made-up was dropped" in capsys.readouterr().err
            for _ in range(COUNT // 20):
                run = [RunRequest("pass"), CellOptions()]
                which = rng.randrange(2)
                run[which] = with_a_bad_field(rng, run[which])
                with pytest.raises(nbdist.ClusterError, match="refused a call"):
                    cluster.perform("nbdist.head.cell:run", request=run[0], options=run[1])

            assert [rank.pid for rank in cluster.status().ranks] == pids
            cluster.run("total = kept.clone(); dist.all_reduce(total)")
            assert [each.tolist() for each in cluster.pull("kept")] == [[1.0] * 3, [2.0] * 3]
            assert cluster.pull("total", rank=0).tolist() == [3.0] * 3


def test_odd_values_of_the_users_are_made_plain(cluster, capsys):
    class Code(str):
        def __str__(self):
            return "something else"

    cluster.run(Code("kept = rank"), ranks=Code("0-2"))
    cluster.push({Code("pushed"): 1})
    cluster.run(
        "class Odd(str): pass\n"
        "display('a', display_id=['a']); display('b', display_id=Odd('b')).update('c')\n"
        "display({Odd('text/plain'): Odd('d')}, raw=True, metadata={Odd('k'): Odd('v')})\n"
        "from IPython.display import clear_output; clear_output(wait=Odd('yes'))"
    )
    assert capsys.readouterr().out.split("[ranks 0-2] ")[1:] == ["'a'\n", "'c'\n", "d\n"]
    assert cluster.pull(Code("kept"), "pushed") == ([0, 1, 2], [1, 1, 1])


def test_an_output_that_cannot_travel_costs_only_itself(cluster):
    nest = "from IPython.display import JSON\ndef nest(n): return {'a': nest(n - 1)} if n else {}\n"
    result = cluster.run(nest + "display(JSON(nest(150)), JSON(nest(600))); print('on')", ranks=0)
    assert result.stderr == ["nbdist has dropped an output: it is nested more than 200 deep\n"]
    assert [entry.text for entry in result.outputs[0].entries][::2] == [
        "<IPython.core.display.JSON object>",
        "on",
    ]
    result = cluster.run("display({'text/plain': 'é\\ud800'}, raw=True)", ranks=0)
    assert result.outputs[0].entries[0].text == "é?"


def test_an_interrupt_frees_the_kernel_from_a_suspended_head(kernel):
    said = kernel.run(
        "import nbdist, nbdist.cluster.connection as link\n"
        "link._SILENCE_SECONDS, usual = 0.5, link._SILENCE_SECONDS\n"
        "print(nbdist.current().connection.process.pid)"
    )
    head = psutil.Process(int(said.stdout))
    cell = kernel.begin("%%distributed\nimport time; kept = 1; print('on'); time.sleep(600)")
    kernel.follow(cell, lambda cell: "on" in cell.text)
    head.suspend()
    try:
        kernel.interrupt()
        assert "has not answered" in kernel.finish(cell).error
        assert "STARTING -> READY" in kernel.run("%nbdist logs --head").text
    finally:
        head.resume()
    kernel.run("link._SILENCE_SECONDS = usual\n%nbdist interrupt")
    assert kernel.run("%%distributed\nkept").text.endswith("[ranks 0-2] 1\n")


def test_an_interrupt_frees_the_kernel_from_a_head_suspended_in_a_restart(new_kernel, tmp_path):
    (tmp_path / "slow.py").write_text("open('importing', 'w'); import time; time.sleep(600)")
    said = new_kernel.run(
        "import nbdist, nbdist.cluster.connection as link, nbdist.cluster.cluster as facade\n"
        "link._SILENCE_SECONDS, facade.ASK_SECONDS = 0.5, 0.2\n"
        "print(nbdist.start(nproc=1, device='cpu').connection.process.pid)"
    )
    head = psutil.Process(int(said.stdout.split()[-1]))
    cell = new_kernel.begin("%nbdist restart --preload slow")
    wait_until((tmp_path / "importing").exists)
    head.suspend()
    try:
        new_kernel.interrupt()
        assert "has not answered" in new_kernel.finish(cell).error
    finally:
        head.resume()


def test_a_result_that_the_head_cannot_read_fails_only_its_call(cluster):
    cluster.run("class Own: pass\ndef own(): return Own()")
    with pytest.raises(nbdist.ClusterError, match="cannot be read"):
        cluster.call("__main__:own")
    with pytest.raises(nbdist.ClusterError, match="cannot be sent"):
        cluster.ask("__main__:own", {"function": lambda: None})
    cluster.run("Own(); dist.barrier()")


@pytest.fixture
def own_cluster(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(faults_in_head.__file__).parent), prepend=":")
    with nbdist.start(nproc=1, device="cpu") as cluster:
        yield cluster


@pytest.mark.parametrize("is_known", [True, False])
def test_late_news_of_the_earlier_agents_does_not_fail_a_restart(own_cluster, is_known, capsys):
    own_cluster.request("faults_in_head:lose_the_agents", is_known=is_known)
    assert bool(own_cluster.status().fault) == is_known
    own_cluster.restart()
    assert "The job was cancelled." in capsys.readouterr().err
    assert own_cluster.pull("rank") == [0]


def test_a_background_task_that_fails_is_reported_and_logged(own_cluster, capsys):
    own_cluster.request("faults_in_head:fail_in_background")
    own_cluster.run("pass")
    assert "tidy_up failed (KeyError)" in capsys.readouterr().err
    log = own_cluster.logs("head")
    assert "STARTING -> READY" in log
    assert "KeyError: 'mislaid'" in log


def test_a_head_that_fails_says_why_and_a_restart_replaces_it(own_cluster):
    cell = own_cluster.run("import time; time.sleep(600)", background=True)
    own_cluster.request("faults_in_head:crash")
    with pytest.raises(nbdist.ClusterError, match=r"(?s)head exited.*TypeError.*%nbdist restart"):
        cell.wait()
    assert "The head has failed" in own_cluster.logs("head")
    own_cluster.restart()
    assert own_cluster.run("print(rank)").stdout == ["0\n"]
    assert "The head has failed" in own_cluster.logs("head")


def test_an_operation_or_a_reply_that_exits_fails_only_itself(own_cluster):
    own_cluster.run("import nbdist\ndef interrupted(): raise nbdist.Interrupted('x')")
    with pytest.raises(nbdist.ClusterError, match="SystemExit"):
        own_cluster.perform("faults_in_head:leave")
    with pytest.raises(nbdist.ClusterError, match="Interrupted"):
        own_cluster.ask("__main__:interrupted", {})
    own_cluster.run("interrupted;")


def test_a_stop_from_outside_ends_a_restart(own_cluster, tmp_path):
    (tmp_path / "stopper.py").write_text(
        f"import os, time; os.kill({own_cluster.connection.process.pid}, 15); time.sleep(600)"
    )
    with pytest.raises(nbdist.ClusterError, match="stopped from outside"):
        own_cluster.restart(preload="stopper", env={"PYTHONPATH": str(tmp_path)})


def test_a_restart_works_while_the_head_is_ending(own_cluster):
    own_cluster.run("import atexit, time; atexit.register(time.sleep, 600);")
    [rank] = own_cluster.status().ranks
    os.kill(own_cluster.connection.process.pid, 15)
    wait_until(lambda: "STOPPED" in own_cluster.logs("head"))
    own_cluster.restart()
    assert own_cluster.status().ranks[0].pid != rank.pid
