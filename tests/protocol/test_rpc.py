import asyncio
import enum
import pickle
import subprocess
import sys
import threading

import pytest

from nbdist.errors import ClusterError, OptionError
from nbdist.head.api import on_head
from nbdist.node.api import on_agent
from nbdist.protocol import rpc
from nbdist.protocol.rpc import Call, Dispatcher
from nbdist.rank.api import on_rank


class Unreadable:
    def __reduce__(self):
        return sys.exit, (3,)


def refuse(call):
    raise OptionError("No.")


def answer_in_turn(run, request):
    replies = []
    Dispatcher(run).answer(request, replies.append)
    return replies


def answer_awaited(run, request):
    async def awaited(call):
        return run(call)

    replies = []
    asyncio.run(Dispatcher(awaited).answer_async(request, replies.append))
    return replies


@pytest.fixture(params=[answer_in_turn, answer_awaited])
def answer(request):
    return request.param


def test_a_call_is_answered_under_its_id(answer):
    (reply,) = answer(Call.run, rpc.encode(7, rpc.bind(divmod, 7, 2)))
    assert (rpc.id_of(reply), rpc.result_of(reply)) == (7, (3, 1))


@pytest.mark.parametrize(
    ("request_", "run", "said"),
    [
        (rpc.encode(7, Call("builtins:id"))[:-5], Call.run, "cannot be read"),
        (rpc.encode(7, Unreadable()), Call.run, "cannot be read"),
        (rpc.encode(7, ["builtins:id"]), Call.run, "must be a call"),
        (rpc.encode(7, Call("builtins:nothing")), Call.run, "has no attribute"),
        (rpc.encode(7, rpc.bind(sys.exit)), Call.run, "SystemExit"),
        (rpc.encode(7, Call("threading:Lock")), Call.run, "result cannot be sent"),
        (rpc.encode(7, Call("builtins:id")), refuse, "^No.$"),
    ],
    ids=["cut", "exits when read", "no call", "no function", "exits", "no pickle", "refused"],
)
def test_a_bad_request_fails_only_itself(answer, request_, run, said):
    (reply,) = answer(run, request_)
    assert rpc.id_of(reply) == 7
    with pytest.raises((ClusterError, OptionError), match=said):
        rpc.result_of(reply)


def test_a_users_subclasses_cross_as_plain_values():
    class Text(str):
        lock = threading.Lock()

        def __str__(self):
            return "something else"

    class Colour(enum.IntEnum):
        RED = 4

    values = {Text("key"): [Text("a"), Colour.RED, type("F", (float,), {})(0.5), True]}
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(values)
    [(key, plain)] = rpc.decode(rpc.encode(0, values)).items()
    assert (key, plain) == ("key", ["a", 4, 0.5, True])
    assert list(map(type, [key, *plain])) == [str, str, int, float, bool]


def test_remote_names_spell_the_real_functions():
    assert rpc.name_of(on_rank.recovery.heal.rebuild) == "nbdist.rank.recovery.heal:rebuild"
    assert rpc.name_of(on_head.cell.run) == "nbdist.head.cell:run"
    assert rpc.name_of(on_agent.kill) == "nbdist.node.agent:Agent.kill"


def test_naming_a_function_imports_nothing_of_its_process():
    script = (
        "import sys, nbdist; nbdist.Cluster\n"
        "print(*sorted(m for m in sys.modules if m.startswith(('nbdist.head.', 'nbdist.rank.'))))"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert imported.stdout.split() == ["nbdist.head.api", "nbdist.rank.api"]
