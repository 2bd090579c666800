"""What works in a plain cell works in a distributed one."""

import pytest
from live_kernel import wait_until


def test_nothing_that_a_rank_says_is_lost(kernel):
    cell = kernel.run(
        "%%distributed --ranks 1\n"
        "import ctypes, logging, os, subprocess, this, threading, warnings\n"
        "logging.getLogger('lib').warning('logged')\n"
        "warnings.warn('warned')\n"
        "os.write(1, b'descriptor 1\\n'); os.write(2, b'descriptor 2 \\xe9\\n')\n"
        "ctypes.CDLL(None).printf(b'from C, no line end')\n"
        "ctypes.CDLL(None).puts(b'')\n"
        "subprocess.run('echo child > /dev/stderr', shell=True)\n"
        "thread = threading.Thread(target=print, args=['thread']); thread.start(); thread.join()\n"
        "def collate(batch): print('worker'); return batch\n"
        "list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate));"
    )
    said = ["The Zen of Python", "logged", "warned", "descriptor 1", "descriptor 2 \\xe9"]
    said += ["from C, no line end", "child", "thread", "worker"]
    assert sorted(said, key=cell.text.index) == said
    assert "logged" in cell.stream("stderr")


def test_c_code_that_floods_while_it_holds_the_gil_does_not_block(kernel):
    cell = kernel.run(
        "%%distributed --ranks 0\n"
        "import ctypes; text = b'x\\n' * 1_000_000 + b'end\\n'\n"
        "ctypes.PyDLL(None).write(1, text, len(text));"
    )
    assert cell.stdout.endswith("[rank 0] end\n")


def test_output_between_cells_is_kept_and_shown_by_the_next(kernel, tmp_path):
    kernel.run(
        "%%distributed\n"
        "import subprocess\n"
        f"script = 'until [ -e {tmp_path}/go ]; do sleep .02; done; echo later'\n"
        "subprocess.Popen(script, shell=True);"
    )
    (tmp_path / "go").touch()
    wait_until(lambda: kernel.run("%nbdist logs").stdout.count("later\n") >= 3)
    text = kernel.run("%%distributed\nprint('now')").text
    assert text.index("[ranks 0-2] later") < text.index("[ranks 0-2] now")
    assert "later" not in kernel.run("%%distributed\npass").text


def test_logs_gives_a_ranks_whole_output(kernel):
    kernel.run("%%distributed --show none\nfor i in range(30_000): print(rank, i)")
    whole = "".join(f"2 {i}\n" for i in range(30_000))
    assert kernel.run("%nbdist logs 2").stdout.endswith(whole)
    assert "%nbdist logs 1" in kernel.run("%nbdist logs").stdout
    assert "only ranks 0-2" in kernel.fail("%nbdist logs --rank 3").error


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("!echo rank $rank", "[rank 1] rank 1"),
        ("lines = !echo a\nlines", "[ranks 0-2] ['a']"),
        ("%env RANK", "[rank 2] '2'"),
        ("%%time\nprint(world_size)", "Wall time"),
        ("import asyncio\nawait asyncio.sleep(0, 'awaited')", "[ranks 0-2] 'awaited'"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 'ran'))", "[ranks 0-2] 'ran'"),
        ("dist.barrier?", "Synchronize all processes"),
        ("import inspect\ndef f(): return 7\nprint(inspect.getsource(f))", "def f(): return 7"),
        ("import inspect\nclass A:\n  b = 7\nprint(inspect.getsource(A))", "  b = 7"),
        (
            "with torch.profiler.profile() as p: dist.all_reduce(torch.ones(1))\n"
            "print(any('all_reduce' in each.key for each in p.key_averages()))",
            "[ranks 0-2] True",
        ),
    ],
)
def test_ipython_works_on_a_rank(kernel, code, shown):
    assert shown in kernel.run(f"%%distributed\n{code}").text


def test_torch_compile_works(kernel):
    cell = kernel.run(
        "%%distributed --ranks 1\n"
        "@torch.compile(fullgraph=True)\n"
        "def f(x): return x * 2 + rank\n"
        "print(f(torch.ones(2)))"
    )
    assert "[rank 1] tensor([3., 3.])" in cell.text


@pytest.mark.parametrize("code", ["%%time\n1 / 0", "%%capture\n1 / 0", "await (1 / 0)"])
def test_an_error_inside_a_magic_or_an_await_fails_the_cell_once(kernel, code):
    text = kernel.fail(f"%%distributed\n{code}").text
    assert text.count("ZeroDivisionError") == 1
    assert "site-packages" not in text
    assert "asyncio" not in text


def test_an_interrupted_await_does_not_go_on_later(kernel):
    cell = kernel.begin(
        "%%distributed\nimport asyncio; event = asyncio.Event(); print('in')\n"
        "await event.wait(); went_on = True"
    )
    kernel.follow(cell, lambda cell: "[ranks 0-2] in" in cell.text)
    kernel.interrupt()
    assert kernel.finish(cell).status == "error"
    kernel.run(
        "%%distributed\nevent.set(); await asyncio.sleep(0.01); assert 'went_on' not in dir()"
    )


def test_autoreload_picks_up_an_edit(kernel, tmp_path):
    module = tmp_path / "edited.py"
    module.write_text("def f(): return 1\n")
    kernel.run(
        "%%distributed\n%load_ext autoreload\n%autoreload 2\n"
        f"import sys; sys.path.append('{tmp_path}')\nfrom edited import f"
    )
    module.write_text("def f(): return 1 + 1\n")
    kernel.run(f"import os, time; os.utime('{module}', (time.time() + 5,) * 2)")
    assert kernel.run("%%distributed\nf()").text == "[ranks 0-2] 2\n"


def completions(kernel, code):
    reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
    return [code[: reply["cursor_start"]] + match for match in reply["matches"]]


@pytest.mark.parametrize(
    ("typed", "rest"),
    [
        ("%%distributed\nx = only_on_r", "anks"),
        ("%%distributed --ranks 0\nonly_on_ranks.in_fea", "tures"),
        ("%%distributed\ndist.all_red", "uce"),
        ("%%distributed --npr", "oc"),
        ("%%distributed --backend gloo --device cu", "da"),
        ("%nbdist rest", "art"),
        ("%nbdist restart --prel", "oad"),
        ("%nbdist pull only_on", "_ranks"),
        ("only_he", "re"),
    ],
)
def test_tab_completes(kernel, typed, rest):
    kernel.run("%%distributed\nonly_on_ranks = torch.nn.Linear(1, 1)")
    kernel.run("only_here = 1")
    assert typed + rest in completions(kernel, typed)


def test_shift_tab_knows_the_ranks_names(kernel):
    kernel.run("%%distributed\ndef documented(a):\n    'Only on the ranks.'")

    def inspect(code):
        return kernel.client.inspect(code, reply=True, timeout=60)["content"]

    assert "Only on the ranks." in inspect("%%distributed\ndocumented(")["data"]["text/plain"]
    assert not inspect("documented(")["found"]


def test_a_name_error_says_to_push_or_pull(kernel):
    kernel.run("here = 1")
    kernel.run("%%distributed\nthere = 1\nif rank == 1: once = 1")
    assert "%nbdist push here" in kernel.fail("%%distributed\nhere").error
    assert "%nbdist pull there\n" in kernel.fail("there").text
    assert "%nbdist pull once --rank 1" in kernel.fail("once").text
    assert "%nbdist" not in kernel.fail("nowhere").text + kernel.fail("%%distributed\nnowhere").text


def test_auto_sends_every_cell_but_ours_and_local_ones(kernel):
    kernel.run("%nbdist auto on")
    try:
        assert kernel.run("# a comment\nsent = rank\nworld_size").text == "[ranks 0-2] 3\n"
        assert "[ranks 0-2] 3" in kernel.run("%%time\nprint(world_size)").text
        assert kernel.run("%%distributed --ranks 1\nrank").text == "[rank 1] 1\n"
        kernel.run("%nbdist pull sent")
        assert kernel.run("%%local\nsent").text == "[0, 1, 2]\n"
        assert "[0, 1, 2]" in kernel.run("%%local\n%time print(sent)").text
        assert "[0, 1, 2]" in kernel.run("%%local\n%%time\nprint(sent)").text
        kernel.fail("%%local  # here\n1 / 0")
        assert kernel.finish(kernel.begin("assert sent == [0, 1, 2]", silent=True)).status == "ok"
        assert "dist.barrier" in completions(kernel, "dist.barri")
        assert "a cell of its own" in kernel.fail("x = 1\n%nbdist pull x").error
    finally:
        kernel.run("%nbdist auto off")
    assert kernel.run("sent").text == "[0, 1, 2]\n"
    assert "on or off" in kernel.fail("%nbdist auto yes").error
