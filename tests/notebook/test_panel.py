"""The panel's kernel side, driven with the messages that its script sends."""

import os
import time

import psutil
import pytest
from live_kernel import PATIENCE, is_gone, wait_until

from nbdist.notebook.panel.actions import check_form, form_fields
from nbdist.notebook.panel.readings import LogTails
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import read_arguments, split_line


class Panel:
    def __init__(self, kernel):
        self.kernel = kernel
        (output,) = kernel.run("%nbdist panel").outputs
        self.id = output["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
        self.state = {}
        self.send("shown")

    def send(self, action, **more):
        data = {"method": "custom", "content": {"action": action, **more}}
        message = self.kernel.client.session.msg("comm_msg", {"comm_id": self.id, "data": data})
        self.kernel.client.shell_channel.send(message)

    def until(self, condition):
        while not ("fields" in self.state and condition(self.state)):
            content = self.kernel.client.get_iopub_msg(timeout=PATIENCE)["content"]
            if content.get("comm_id") == self.id:
                self.state.update(content["data"]["content"]["state"])
        return self.state

    def run(self, code):
        """Run a cell. That drops the panel's messages, so ask for everything again."""
        self.kernel.run(code)
        self.state = {}
        self.send("shown")

    def report(self, name):
        ended = self.until(
            lambda s: s["task"] and s["task"]["name"] == name and not s["task"]["running"]
        )
        return ended["task"]


def process_of(rank, kernel):
    code = f"import nbdist; print(nbdist.current().status().ranks[{rank}].pid)"
    return psutil.Process(int(kernel.run(code).stdout))


def test_the_form_has_every_cluster_option():
    assert sorted(f["name"] for f in form_fields()) == sorted(o.name for o in CLUSTER_OPTIONS)


@pytest.mark.parametrize(
    ("texts", "field", "words"),
    [
        ({"nproc": "0"}, "nproc", "from 1"),
        ({"env": "A='b"}, "env", "never closed"),
        ({"device": "cpu", "gpus": "0"}, "gpus", "uses none"),
        ({"preset": "absent"}, "preset", "no preset absent"),
    ],
)
def test_an_error_goes_to_its_field(texts, field, words):
    ((name, error),) = check_form(texts).errors.items()
    assert name == field
    assert words in error


@pytest.mark.parametrize("setup", ["echo $In # it's", "export PATH=$PATH:${HOME}/bin"])
def test_the_forms_magic_line_means_the_same_as_the_form(warm_kernel, setup):
    filled = check_form({"nproc": " 4", "env": "A='b c' D={1+1}", "setup": setup})
    line = filled.magic.removeprefix("%nbdist start ")
    expanded = warm_kernel.run(f"print(get_ipython().var_expand({line!r}))").stdout
    assert read_arguments(split_line(expanded), CLUSTER_OPTIONS)[0] == filled.given
    assert filled.given["env"] == {"A": "b c", "D": "{1+1}"}


def test_a_start_can_fail_or_be_cancelled_and_the_panel_follows_magics(new_kernel):
    panel = Panel(new_kernel)
    panel.send("start", texts={"python": "/no/such/python"})
    report = panel.report("start")
    assert report["failed"]
    assert "/no/such/python" in report["text"]

    panel.send("start", texts={"dry_run": "on"})
    panel.until(lambda state: "nothing was launched" in state["task"]["text"])

    panel.send("start", texts={"setup": "sleep 600"})
    panel.until(lambda state: state["task"]["running"] and state["task"]["text"])
    started = new_kernel.process.children(recursive=True)
    panel.send("interrupt")
    assert not panel.report("start")["failed"]
    assert panel.state["cluster"] is None
    wait_until(lambda: all(map(is_gone, started)))

    panel.run("%nbdist start --nproc 2 --device cpu")
    panel.until(lambda state: len(state["ranks"]) == 2 and state["task"] is None)
    panel.run("%nbdist stop")
    panel.until(lambda state: state["cluster"] is None)


def test_heal_replaces_a_dead_rank(kernel):
    process_of(1, kernel).kill()
    panel = Panel(kernel)
    panel.until(lambda state: state["ranks"] and state["ranks"][1]["state"] == "dead")
    panel.send("heal")
    assert not panel.report("heal")["failed"]
    state = panel.until(lambda state: state["ranks"][1]["state"] == "idle")
    assert psutil.pid_exists(state["placements"][1]["pid"])
    panel.send("close")


def test_figures_keep_coming_while_a_rank_holds_its_gil(kernel, tmp_path):
    spinning = process_of(1, kernel)
    panel = Panel(kernel)
    panel.until(lambda state: state.get("figures"))
    began = tmp_path / "began"
    code = f"import itertools\nopen({str(began)!r}, 'w').close()\nsum(itertools.repeat(1))"
    cell = kernel.begin(f"%%distributed --ranks 1\n{code}")
    wait_until(began.exists)
    since = time.monotonic() + 1

    def spins(state):
        cpu, *_ = state["figures"]["ranks"].get("1", [0])
        return state["busy"] and state["figures"]["at"] > since and cpu

    try:
        panel.until(spins)
    finally:
        spinning.kill()
        kernel.finish(cell)
        panel.send("close")


def test_a_panel_whose_browser_has_gone_silent_stops_its_thread(new_kernel):
    new_kernel.run("from nbdist.notebook.panel import controller; controller.LEASE_SECONDS = 0.1")
    new_kernel.run("%nbdist panel")
    # From a thread, since any cell would renew the lease.
    new_kernel.run("""import pathlib, threading
controllers = [each for each in threading.enumerate() if each.name == 'nbdist-panel']
def watch():
    for thread in controllers: thread.join()
    pathlib.Path('ended').touch()
threading.Thread(target=watch).start()""")
    wait_until(lambda: os.path.exists(f"{new_kernel.process.cwd()}/ended"))


def test_without_widgets_the_panel_prints_the_status(kernel):
    cell = kernel.run(
        "%env NBDIST_WIDGETS=0\n%nbdist panel\nimport os; del os.environ['NBDIST_WIDGETS']"
    )
    assert "The panel is off" in cell.stdout
    assert "3 ranks" in cell.stdout


def test_the_output_tab_follows_the_end_of_each_log(tmp_path):
    tails, log = LogTails(), tmp_path / "rank-0.log"

    def lines():
        tails.look(str(tmp_path), [0, 1])
        return [row.item.text for row in tails.fold.rows]

    log.write_text("a\n\r10%")
    assert lines() == ["a", "10%"]
    with log.open("a") as more:
        more.write("\r20%")
    assert lines() == ["a", "20%"]
    with log.open("a") as more:
        more.writelines(f"\nline {number}" for number in range(100_000))
    assert lines()[-2:] == ["line 99998", "line 99999"]
    assert len(lines()) <= 201
