"""torch's C++ memory is touched only on a tested torch or after a self-test, and never when off."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hanging import HEALED, TRAINING, assert_sums_are_right, failure, pids

import nbdist

NOTE = "nbdist leaves torch's C++ memory alone"
SYMBOLS = {
    "signalException": "failing the wait for a transfer",
    "4Work6finishE": "failing the wait for a collective",
    "finishWorkGlooError": "failing a running collective",
    "runLoop": "adding a worker",
    "release_resources": "emptying a process group",
}
# What a torch with other insides would make of our guesses, and the step that must notice.
WRONG = {
    "symbols._PAIR = 'Another'": "finding gloo's connections",
    "symbols.is_transfer = lambda awaited: False": "failing the wait for a transfer",
    "symbols._BACKEND_WORDS = 3": "failing a running collective",
    "symbols._done_offset = lambda: 16": "failing a running collective",
    "symbols.add_worker = lambda address: None": "adding a worker",
    "symbols._store_offset = lambda: 8": "emptying a process group",
    "memory.unlock_if_mine = lambda *_: None": "surviving a message that is too long",
}

# Each case is a fork of one process, so torch is imported once.
DECIDER = """
import ctypes, json, os, sys, time, torch
from nbdist.rank.native import gate, memory, self_test, symbols

def at_symbol(part, act):
    sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and part in args[1] and act())

def hurry(step):
    run = self_test.STEPS[step]
    self_test.STEPS[step] = lambda: (setattr(self_test, "_PATIENCE_S", 1), run())

def lack():
    raise AttributeError("undefined symbol")

for line in sys.stdin:
    if not os.fork():
        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        exec(json.loads(line))
        gate.settle()
        left = open(f"/proc/self/task/{os.getpid()}/children").read()
        print(json.dumps([memory.closed, len(forks), left]), flush=True)
        os._exit(0)
    os.wait()
"""

# In every process of a cluster. It notes each look at memory and each C++ name that is looked up.
AUDITOR = """
import os, sys

def audit(event, args):
    name = args[0] if event == "open" else args[1] if event == "ctypes.dlsym" else ""
    if isinstance(name, str) and name.startswith(("/proc/self/mem", "_Z", "__cxa")):
        with open(os.path.join(os.path.dirname(__file__), "touched"), "a") as log:
            print(name, file=log)
        if os.environ.get("CRASH_AT", "?") in name:
            os.abort()

sys.addaudithook(audit)
"""


@pytest.fixture(scope="module")
def decide():
    """Gives why the gate is closed after some code has run, and how many self-tests that took."""
    environ = {name: value for name, value in os.environ.items() if name != "NBDIST_NATIVE"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DECIDER], env=environ, **pipes) as decider:

        def ask(code="", version="3.0.0+cpu"):
            print(json.dumps(f"torch.__version__ = {version!r}\n{code}"), file=decider.stdin)
            decider.stdin.flush()
            closed, forks, children = json.loads(decider.stdout.readline())
            assert not children
            return closed, forks

        yield ask


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    (folder / "sitecustomize.py").write_text(AUDITOR)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path}, folder / "touched"


@pytest.fixture(scope="module")
def warm_off(audited):
    with nbdist.start(nproc=2, device="cpu", env={**audited[0], "NBDIST_NATIVE": "off"}) as cluster:
        yield cluster


@pytest.fixture
def off(warm_off, audited):
    """Two ranks with the switch off. Whatever the test does, they must touch nothing."""
    audited[1].write_text("")
    warm_off.restart()
    yield warm_off
    assert audited[1].read_text() == ""


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.13.0+cpu", "2.16.0+cu132"])
def test_a_tested_release_needs_no_self_test(decide, version):
    assert decide(version=version) == ("", int(os.uname().machine != "x86_64"))


@pytest.mark.parametrize(
    "version",
    ["3.0.0+cpu", "2.16.0.dev20260901+cu132", "2.13.0a0+nv26.07", "2.13.0", "2.13.0+rocm7.1"],
)
def test_any_other_build_is_let_through_by_the_self_test(decide, version):
    assert decide(version=version) == ("", 1)


def test_the_switch_forces_the_self_test_or_spares_it(decide):
    assert decide("os.environ['NBDIST_NATIVE'] = 'self-test'", "2.13.0+cpu") == ("", 1)
    assert decide("os.environ['NBDIST_NATIVE'] = 'off'") == ("NBDIST_NATIVE is off", 0)


@pytest.mark.parametrize("symbol, step", SYMBOLS.items())
def test_the_self_test_notices_a_missing_symbol(decide, symbol, step):
    closed, _ = decide(f"at_symbol({symbol!r}, lack)")
    assert closed == f"on torch 3.0.0+cpu its self-test failed at {step} (undefined symbol)"


def test_every_symbol_of_torch_is_among_those():
    source = (Path(nbdist.__file__).parent / "rank/native/symbols.py").read_text()
    for symbol in re.findall(r'"(_Z\w+)', source):
        # The profiler's counter is only read, and a torch without it loses nothing else.
        assert any(part in symbol for part in (*SYMBOLS, "profiler4impl")), symbol


@pytest.mark.parametrize("guess, step", WRONG.items())
def test_the_self_test_notices_a_wrong_guess(decide, guess, step):
    assert f" at {step}" in decide(f"hurry({step!r})\n{guess}")[0]


def test_a_self_test_that_crashes_only_closes_the_gate(decide):
    closed, _ = decide("at_symbol('runLoop', lambda: ctypes.string_at(8))")
    assert closed.endswith("its self-test was killed by SIGSEGV at adding a worker")


def test_a_self_test_that_hangs_is_killed(decide):
    hang = "self_test.STEPS = {'sleeping': lambda: time.sleep(9999)}"
    assert "its self-test hung at" in decide(f"gate._DEADLINE_S = 1\n{hang}")[0]


def test_a_bad_switch_is_refused(monkeypatch):
    refusal = "NBDIST_NATIVE is 'of', but it takes auto, off or self-test"
    with pytest.raises(nbdist.OptionError, match=refusal):
        nbdist.start(nproc=1, device="cpu", env={"NBDIST_NATIVE": "of"})
    monkeypatch.setenv("NBDIST_NATIVE", "of")
    with pytest.raises(nbdist.OptionError, match=refusal):
        nbdist.start(nproc=1, device="cpu")


def test_ranks_use_what_the_self_test_has_allowed(audited, capsys):
    with nbdist.start(nproc=2, device="cpu", env={**audited[0], "NBDIST_NATIVE": "self-test"}) as c:
        assert NOTE not in capsys.readouterr().err
        audited[1].write_text("")
        assert HEALED in failure(c, "if rank == 0: dist.recv(torch.ones(2))")
        assert "/proc/self/mem" in audited[1].read_text()


def test_spawned_ranks_obey_a_failed_self_test_and_do_not_repeat_it(audited, capsys):
    env, touched = audited
    touched.write_text("")
    thread = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"
    touched.with_name("threaded.py").write_text(thread)
    env = {**env, "NBDIST_NATIVE": "self-test", "CRASH_AT": "runLoop"}
    with nbdist.start(nproc=2, device="cpu", env=env, preload=["threaded"]) as cluster:
        said = capsys.readouterr().err
        assert "spawned" in said and said.count(NOTE) == 1
        assert "its self-test was killed by SIGABRT at adding a worker" in said
        assert HEALED in failure(cluster, "if rank: dist.barrier()")
    names = touched.read_text().split()
    assert [name for name in names if "runLoop" in name] == names[-1:]


def test_the_start_says_once_that_it_is_off(off, capsys):
    capsys.readouterr()
    off.restart()
    assert_sums_are_right(off)
    off.heal()
    assert capsys.readouterr().err.count(f"{NOTE}: NBDIST_NATIVE is off.") == 1


@pytest.mark.parametrize(
    "code, verdict",
    [
        ("if rank == 0: dist.barrier()", "Rank 0 waits in barrier"),
        ("dist.recv(torch.ones(2), 1 - rank)", "which rank 1 will never match"),
        ("if rank: work = dist.all_reduce(torch.ones(9), async_op=True)", "Rank 1 began"),
        (
            "x = torch.ones(4)\n"
            "dist.all_reduce(x, async_op=True) if rank else dist.broadcast(x, 0, async_op=True)",
            "in its place",
        ),
        ("if rank: dist.new_group()", "in new_group"),
    ],
    ids=["collective", "transfer", "left over", "left over and different", "new_group"],
)
def test_when_off_a_wait_in_python_still_gets_a_verdict(off, code, verdict):
    message = failure(off, code)
    assert verdict in message and HEALED in message
    assert_sums_are_right(off)


def test_when_off_an_interrupt_frees_waits_in_cxx_and_old_handles_work(off):
    before = pids(off)
    off.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(2))")
    off.run("world, pair = dist.group.WORLD, dist.new_group()")
    for wait in ("train(model, optimizer, [2])", "world.get_group_store().get('never set')"):
        assert HEALED in failure(off, f"if rank == 0: {wait}", timeout=2)
        off.run("train(model, optimizer, [3]); assert_replicas_equal(model)", timeout=99)
        off.run("dist.monitored_barrier(pair); assert world.name() == 'gloo'", timeout=99)
    assert pids(off) == before


def test_when_off_an_overflow_kills_the_receiver_and_its_replacement_shares_the_groups(off):
    off.run("world = dist.group.WORLD")
    code = "dist.recv(torch.ones(4), 0) if rank else dist.send(torch.ones(40), 1)"
    assert "Rank 1 was replaced" in failure(off, code)
    off.run(
        "assert rank or world is dist.group.WORLD\n"
        "store = dist.group.WORLD.get_group_store()\n"
        "store.set(str(rank), 'here'); store.get(str(1 - rank))",
        timeout=99,
    )
    assert_sums_are_right(off)


def test_when_off_a_group_that_is_full_of_old_backends_is_made_anew(off):
    off.run(
        "from nbdist.rank.c10d import torch_private; torch_private._FREE_KINDS = range(254, 256)"
    )
    assert [off.heal(), off.heal()] == [HEALED, HEALED]
    assert "not be rebuilt in place: a group has room for no more backends" in off.heal()
    assert off.heal() == HEALED
    assert_sums_are_right(off)


@pytest.mark.gpu
def test_when_off_nccl_groups_heal_in_place_and_can_be_split():
    env = {"NBDIST_NATIVE": "off"}
    with nbdist.start(nproc=2, device="cuda", share_gpus=True, env=env) as cluster:
        cluster.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(2))")
        cluster.run("world, pair = dist.group.WORLD, dist.new_group()")
        for _ in range(2):
            assert cluster.heal() == HEALED
            cluster.run(
                "train(model, optimizer, [3]); assert_replicas_equal(model)\n"
                "groups = [world, pair]\n"
                "if world.bound_device_id: groups.append(dist.split_group(split_ranks=[[0, 1]]))\n"
                "for group in groups:\n"
                "    total = torch.ones(1, device=device); dist.all_reduce(total, group=group)\n"
                "    assert total.item() == group.size() == 2\n"
                "dist.barrier()",
                timeout=99,
            )
