import re
from pathlib import Path

import pytest

from nbdist.options.cell import CELL_OPTIONS
from nbdist.options.cluster import CLUSTER_OPTIONS


def has_shown(text):
    return lambda cell: text in cell.text


def test_output_is_folded_and_in_rank_order_whoever_finishes_first(kernel):
    cell = kernel.run(
        "%%distributed\n"
        "import time; time.sleep(0.2 * (2 - rank))\n"
        "print('start'); print('odd' if rank % 2 else 'even'); print('rank', rank); print('end')"
    )
    assert [output["output_type"] for output in cell.outputs] == ["stream"]
    assert cell.stdout == (
        "[ranks 0-2] start\n"
        "[ranks 0,2] even\n"
        "[rank 0] rank 0\n"
        "[rank 1] odd\n"
        "[rank 1] rank 1\n"
        "[rank 2] rank 2\n"
        "[ranks 0-2] end\n"
    )


def test_output_is_live(kernel, tmp_path):
    cell = kernel.begin(
        "%%distributed\n"
        "import os, time\n"
        "print('half', 'a line', end='')\n"
        f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    )
    kernel.follow(cell, has_shown("[ranks 0-2] half a line"))
    (tmp_path / "go").touch()
    assert kernel.finish(cell).text == "[ranks 0-2] half a line\n"


def test_the_last_value_shows_as_in_a_plain_cell(kernel):
    assert kernel.run("%%distributed\n1\n{'a': rank // 2}").text == (
        "[ranks 0-1] {'a': 0}\n[rank 2] {'a': 1}\n"
    )
    assert kernel.run("%%distributed\n_['a'] * 0").text == "[ranks 0-2] 0\n"
    assert kernel.run("%%distributed\nrank;  # quiet").outputs == []
    assert kernel.run("%%distributed\nNone").outputs == []


def test_show_limits_output_but_not_errors(kernel):
    assert kernel.run("%%distributed --show 1\nprint(rank)").text == "[rank 1] 1\n"
    cell = kernel.fail("%%distributed --show none\nprint('hidden')\nassert rank != 2")
    assert "[rank 2] Traceback" in cell.text
    assert "] hidden" not in cell.text


def test_each_distinct_error_has_one_traceback_with_only_the_users_lines(kernel):
    kernel.run("%%distributed\ndef fail():\n    return {}['k'] if rank else 1 / 0")
    error = kernel.fail("%%distributed\npass\nfail()").error
    assert re.findall(r"^\[.*\] Traceback", error, re.M) == [
        "[rank 0] Traceback",
        "[ranks 1-2] Traceback",
    ]
    assert (
        re.findall(r'File "(.*)", line (\d)', error) == [("<cell 2>", "2"), ("<cell 1>", "2")] * 2
    )
    assert "return {}['k'] if rank else 1 / 0" in error
    assert error.count("KeyError") == error.count("ZeroDivisionError") == 1


def test_a_syntax_error_shows_once(kernel):
    text = kernel.fail("%%distributed\nx = 1\ndef f(:").text
    assert text.count("SyntaxError") == text.count("File") == 1
    assert "line 2" in text


def test_an_interrupt_stops_all_ranks_and_fails_the_cell(kernel):
    cell = kernel.begin(
        "%%distributed\n"
        "import os, time; kept = rank; print('in')\n"
        "time.sleep(600) if rank else (os.system('echo shell; sleep 600'), time.sleep(0))\n"
    )
    kernel.follow(cell, lambda cell: "[ranks 0-2] in" in cell.text and "shell" in cell.text)
    kernel.interrupt()
    assert kernel.finish(cell).status == "error"
    assert "nterrupted" in cell.error
    assert kernel.run("%nbdist pull kept\nprint(kept)").stdout == "[0, 1, 2]\n"


def test_a_flood_is_bounded_and_says_where_the_whole_is(kernel):
    text = kernel.run("%%distributed\nfor i in range(200_000): print(rank, i)").text
    assert len(text) < 50_000
    left_out, log = re.search(r"([\d,]+) lines left out.* in (\S+)", text).groups()
    assert int(left_out.replace(",", "")) + text.count("[rank 1] 1 ") == 200_000
    assert "[rank 1] 1 0\n" in text
    assert "[rank 1] 1 199999\n" in text
    assert "\n1 100000\n" in Path(log.replace("*", "1")).read_text()


def test_other_options_are_refused_and_the_variables_kept(kernel):
    kernel.run("%%distributed --nproc 3 --backend gloo\nkept = 1")
    error = kernel.fail("%%distributed --nproc 2\nkept = 2").error
    assert "has --nproc 3" in error
    assert error.endswith("%nbdist restart --nproc 2")
    assert "no --env" in kernel.fail("%nbdist start --env A=1").error
    assert "%nbdist restart" in kernel.fail("import nbdist; nbdist.start(nproc=2)").error
    kernel.run("with nbdist.start(nproc=3) as same: assert same is nbdist.current()")
    assert kernel.run("%%distributed\nprint(kept)").text == "[ranks 0-2] 1\n"

    assert "Restarted 2 ranks" in kernel.run("%nbdist restart --nproc 2").text
    assert kernel.run("%%distributed\nprint('kept' in dir())").text == "[ranks 0-1] False\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [("--npoc 8", "Did you mean --nproc"), ("--ranks 9", "only ranks 0-2"), ("--show 3", "rank 3")],
)
def test_a_bad_option_runs_nothing(kernel, line, said):
    error = kernel.fail(f"%%distributed {line}\nran = True").error
    assert said in error
    assert len(error.splitlines()) <= 3
    kernel.run("%%distributed\nassert 'ran' not in dir()")


def test_names_expand_on_the_option_line_only(kernel):
    kernel.run("n, who = 3, 1")
    cell = kernel.run("%%distributed --nproc $n --ranks {who + 1}\nprint('$n {who}')")
    assert cell.text == "[rank 2] $n {who}\n"


def test_functions_and_classes_from_cells_travel_both_ways(kernel):
    kernel.run(
        "import dataclasses, math\n"
        "scale, rank = 10, 'the notebook has one too'\n"
        "@dataclasses.dataclass\n"
        "class Config:\n"
        "    lr: float\n"
        "def mine(): return math.floor(scale * rank + only_there)\n"
        "config = Config(0.5)\n"
        "%nbdist push Config mine config"
    )
    kernel.run(
        "%%distributed\n"
        "assert isinstance(config, Config)\n"
        "only_there = 1\n"
        "made = Config(mine())\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) * 0 + made.lr\n"
        "net = Net(1, 1)"
    )
    cell = kernel.run("%nbdist pull made\nprint(made, isinstance(made[0], Config))")
    assert cell.text == "[Config(lr=1), Config(lr=11), Config(lr=21)] True\n"
    cell = kernel.run("one = %nbdist pull net --rank 2\nprint(one(one.bias).item())")
    assert cell.text == "21.0\n"


def test_push_and_pull_refuse_what_is_not_there(kernel):
    assert "no such variable" in kernel.fail("%nbdist push absent").error
    assert "There is no variable absent" in kernel.fail("%nbdist pull absent").error
    assert "'a.b' is not one" in kernel.fail("%nbdist pull a.b").error
    assert "Nothing to push" in kernel.fail("%nbdist push").error
    assert "Did you mean status?" in kernel.fail("%nbdist staus").error


def test_status_lists_the_ranks(kernel):
    kernel.run("%%distributed\nimport os; pid = os.getpid()")
    pids = kernel.run("%nbdist pull pid\nprint(*pid)").stdout.split()
    text = kernel.run("%nbdist status").text
    assert "3 ranks, backend gloo" in text
    assert re.findall(r"^\d +\S+ +(\d+) +cpu .* idle$", text, re.M) == pids


def test_the_help_explains_every_option(kernel):
    def page(magic):
        return kernel.run(f"{magic}?").payload[0]["data"]["text/plain"]

    distributed, nbdist = page("%%distributed"), page("%nbdist")
    assert all(each.flag in distributed for each in (*CELL_OPTIONS, *CLUSTER_OPTIONS))
    assert all(each.flag in nbdist for each in CLUSTER_OPTIONS)
    assert all(word in nbdist for word in ("restart", "push", "--rank R"))


def test_reloading_the_extension_keeps_the_cluster(kernel):
    kernel.run("%%distributed\nkept = 1")
    kernel.run("%reload_ext nbdist")
    assert kernel.run("%%distributed\nkept").text == "[ranks 0-2] 1\n"
