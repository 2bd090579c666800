import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
from live_kernel import wait_until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

HOSTILE = "<img src=x onerror=window.attacked=1>$a$"


def wait_for(name):
    """Code that goes on once the test has made a file of this name."""
    return f"while not __import__('os').path.exists('{name}'): __import__('time').sleep(0.02)\n"


def button(place, name):
    return place.get_by_role("button", name=name, exact=isinstance(name, str))


def rows(place):
    return place.locator(".nbdist-row")


def assert_page_is_sound(notebook):
    assert notebook.errors == []
    assert notebook.foreign == []
    assert notebook.page.evaluate("window.attacked") is None
    expect(notebook.page.locator("body")).not_to_contain_text(re.compile("IOPub|model not found"))


@pytest.fixture(scope="module")
def warm_notebook(jupyter):
    with jupyter.notebook() as notebook:
        notebook.run("%load_ext nbdist\n%nbdist start --nproc 8 --device cpu")
        yield notebook


@pytest.fixture
def notebook(warm_notebook):
    """JupyterLab with eight ranks."""
    warm_notebook.command("notebook:clear-all-cell-outputs")
    yield warm_notebook
    if warm_notebook.page.locator(".jp-InputPrompt", has_text="*").count():  # the test has failed
        warm_notebook.command("notebook:interrupt-kernel")
    warm_notebook.wait_until_idle()
    assert_page_is_sound(warm_notebook)


def test_a_day_with_the_panel_from_start_to_reopening(jupyter):
    with jupyter.notebook("day") as notebook:
        panel = notebook.run("%load_ext nbdist\n%nbdist panel")
        nproc = panel.get_by_label("--nproc", exact=True)
        nproc.fill("eight")
        expect(nproc).to_have_accessible_description(re.compile("whole number"))
        nproc.fill("3")
        panel.get_by_text("More options").click()
        panel.get_by_label("--device", exact=True).select_option("cpu")
        expect(panel.locator("code")).to_have_text("%nbdist start --nproc 3 --device cpu")
        nproc.press("Enter")
        expect(panel.locator("tbody tr")).to_contain_text(["idle"] * 3)

        cell = notebook.begin(f"""%%distributed
print("shared"); print("own", rank); print({HOSTILE!r})
while rank == 2: pass
dist.all_reduce(torch.ones(1))""")
        expect(button(cell, re.compile("rank 0, waiting in all_reduce"))).to_be_visible()
        expect(rows(cell)).to_have_count(5)
        button(cell, re.compile("rank 1,")).click()
        own = ["[ranks 0-2] shared", "[rank 1] own 1", f"[ranks 0-2] {HOSTILE}"]
        expect(rows(cell)).to_have_text(own)
        button(cell, "All ranks").click()
        cell.get_by_role("searchbox").press_sequentially("OWN")
        expect(rows(cell)).to_have_count(3)
        assert "widget-view" not in json.dumps(notebook.save()), "saved in the middle of a cell"

        for name in ("Heal", "Restart", "Stop"):
            expect(button(panel, name)).to_be_disabled()
        spinning = panel.locator("tbody tr").nth(2)
        expect(spinning).to_contain_text(re.compile(r"running[1-9]\d*%\d+ MiB"))
        history = spinning.locator("polyline").first
        expect(history).not_to_have_attribute("points", history.get_attribute("points"))
        panel.get_by_role("tab", name="Stacks").click()
        expect(panel.get_by_label("Stacks").last).to_contain_text("while rank == 2")
        panel.get_by_role("tab", name="Output").click()
        button(panel, re.compile("rank 1,")).click()
        expect(rows(panel)).to_have_text(own)
        button(panel, "Interrupt").click()
        expect(notebook.finish(cell)).to_contain_text("Interrupted ranks 0-2")
        expect(cell.locator(".nbdist")).to_have_count(0)

        panel.get_by_role("tab", name="Topology").click()
        picture = panel.get_by_role("img", name=re.compile("NUMA"))
        wait_until(lambda: picture.evaluate("image => image.naturalWidth"))
        panel.get_by_role("tab", name="Timings").click()
        button(panel, "Run").click()
        expect(panel.locator(".nbdist-timings")).to_contain_text("gloo")

        button(panel, "Stop").click()
        notebook.page.keyboard.press("Escape")
        expect(button(panel, "Stop")).to_be_focused()
        button(panel, "Stop").click()
        button(panel, "Yes, stop").click()
        expect(panel).to_contain_text("No cluster is running")
        expect(notebook.run("import nbdist; print(nbdist.current())")).to_have_text("None")
        saved = notebook.save()
        assert_page_is_sound(notebook)

    record = "".join(output.get("text", "") for output in saved.cells[1].outputs)
    assert record.startswith("[ranks 0-2] shared\n[rank 0] own 0\n[rank 1] own 1\n[rank 2] own 2\n")
    assert {output.output_type for output in saved.cells[1].outputs} == {"stream", "error"}
    exported, _ = pytest.importorskip("nbconvert").HTMLExporter().from_notebook_node(saved)
    assert "[rank 1] own 1" in exported
    assert HOSTILE not in exported

    # Another's notebook is not trusted, and its kernel has never heard of our widgets.
    saved.cells[0].source += " # changed"
    (jupyter.folder / "reopened.ipynb").write_text(json.dumps(saved))
    with jupyter.notebook("reopened") as notebook:
        page = notebook.page.locator(".jp-Notebook")
        expect(page).to_contain_text("[rank 1] own 1")
        expect(page).to_contain_text("The nbdist panel shows here while its kernel runs")
        assert_page_is_sound(notebook)


def test_notebook_7_shows_both_widgets_and_the_panel_comes_back_after_a_reload(jupyter):
    with jupyter.notebook(app="notebook") as notebook:
        panel = notebook.run("%load_ext nbdist\n%nbdist panel")
        cell = notebook.begin(f"%%distributed --device cpu\nprint(rank)\n{wait_for('never')}")
        expect(rows(cell)).to_have_count(2)
        button(cell, re.compile("rank 1,")).click()
        expect(rows(cell)).to_have_text(["[rank 1] 1"])
        button(panel, "Interrupt").click()
        expect(notebook.finish(cell)).to_contain_text("Interrupted")
        notebook.save()
        notebook.page.reload()
        expect(panel.locator("tbody tr")).to_contain_text(["idle"] * 2)

        notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        notebook.wait_until_idle()
        expect(panel).to_contain_text("The nbdist panel shows here while its kernel runs")
        assert_page_is_sound(notebook)


def test_pictures_colours_and_progress_bars_update_in_place_and_are_saved_once(notebook):
    cell = notebook.begin(f"""%%distributed --ranks 0-1
import matplotlib.pyplot as plt, pandas, tqdm, tqdm.auto, tqdm.notebook
from IPython.display import HTML, clear_output
print("cleared"); clear_output()
print("\\x1b[31mred\\x1b[0m")
plt.plot([1, 2]); plt.show()
display(pandas.DataFrame({{"loss": [rank]}}))
note = display(HTML("<i>before</i>"), display_id=True)
makers = dict(plain=tqdm.tqdm, auto=tqdm.auto.tqdm, notebook=tqdm.notebook.tqdm)
bars = [make(total=2, desc=name, mininterval=0, bar_format="{{desc}} {{n}}/2")
        for name, make in makers.items()]
{wait_for("second")}
note.update(HTML("<i>after</i>"))
for bar in bars: bar.update()
{wait_for("third")}
for bar in bars: bar.update()
for bar in bars: bar.close()""")
    bars = rows(cell).filter(has_text="/2")
    expect(bars).to_contain_text(["plain 0/2", "auto 0/2", "notebook 0/2"])
    expect(rows(cell).filter(has=notebook.page.locator("img"))).to_have_text(["[ranks 0-1]"])
    expect(rows(cell).filter(has=notebook.page.locator("table"))).to_have_count(2)
    expect(cell.locator(".nbdist-stand-in")).to_be_attached()
    expect(cell.locator(".nbdist-stand-in")).to_be_hidden()
    red = rows(cell).get_by_text("red", exact=True)
    assert red.evaluate("e => getComputedStyle(e).color != getComputedStyle(e.parentNode).color")
    (notebook.path.parent / "second").touch()
    expect(bars).to_have_text([f"[ranks 0-1] {name} 1/2" for name in ("plain", "auto", "notebook")])
    expect(rows(cell).locator("i")).to_have_text(["after"])
    (notebook.path.parent / "third").touch()
    notebook.finish(cell)

    saved = json.dumps(notebook.save().cells[-1].outputs)
    assert re.findall(r"(\w+) (\d)/2", saved) == [("plain", "2"), ("auto", "2"), ("notebook", "2")]
    counts = [
        saved.count(text) for text in ("image/png", "<table", "<i>after", "before", "cleared")
    ]
    assert counts == [1, 2, 1, 0, 0]


def test_logged_values_are_drawn_live_in_the_cell_and_the_panel_and_saved_once(notebook):
    panel = notebook.run("%nbdist panel")
    panel.get_by_role("tab", name="Metrics").click()
    expect(panel).to_contain_text("Nothing has been logged")
    name = "<img src=x onerror=window.attacked=1>"
    cell = notebook.begin(f"""%%distributed
import itertools, time, nbdist
for step in itertools.count():
    nbdist.log({{{name!r}: rank + 1 / (1 + step)}}, norm=float("nan") if rank == step == 3 else 1)
    time.sleep(0.05)""")
    for place in (cell, panel):
        chart = place.locator("svg.nbdist-chart")
        expect(chart).to_contain_text(name)
        expect(place).to_contain_text("norm is NaN on rank 3 at step 3.")
        expect(chart.locator("desc")).not_to_have_text(chart.locator("desc").text_content())
    notebook.command("notebook:interrupt-kernel")
    expect(notebook.finish(cell)).to_contain_text("Interrupted ranks 0-7")
    expect(cell.locator("svg.nbdist-chart")).to_have_count(1)
    saved = [each.data for each in notebook.save().cells[-1].outputs if "data" in each]
    assert [sorted(each) for each in saved] == [["image/svg+xml", "text/html", "text/plain"]]
    assert_page_is_sound(notebook)


def test_a_quick_cell_never_shows_a_widget(notebook):
    notebook.page.evaluate("""() => {
        window.widgets = 0;
        new MutationObserver(() => { widgets += document.querySelectorAll('.nbdist').length })
            .observe(document.body, {childList: true, subtree: true});
    }""")

    def quick_run():
        """A busy machine can make any cell slow, and then a widget is due."""
        notebook.page.evaluate("widgets = 0")
        outputs = notebook.run("%%time\n%%distributed\nprint('line')")
        return (
            outputs
            if re.search(r"Wall time: (\d?\d|[1-4]\d\d)(\.\d+)? ms", outputs.inner_text())
            else None
        )

    outputs = wait_until(quick_run)
    assert notebook.page.evaluate("widgets") == 0
    expect(outputs.locator(".jp-OutputArea-child")).to_have_count(1)
    expect(outputs).to_contain_text("[ranks 0-7] line")


def test_a_flood_trips_no_limit_and_the_tab_still_answers(notebook):
    cell = notebook.begin(f"""%%distributed
for line in range(100_000): print("line", line, "of rank", rank)
{wait_for("flooded")}""")
    cell.get_by_role("searchbox").fill("line 99999 ")
    expect(rows(cell)).to_have_count(8)
    cell.get_by_role("searchbox").fill("")
    expect(rows(cell)).to_have_count(300)
    expect(rows(cell).last).to_contain_text("line 99999 ")
    button(cell, re.compile("Show earlier lines")).click()
    expect(rows(cell).filter(has_text="99,800 lines left out")).not_to_have_count(0)
    (notebook.path.parent / "flooded").touch()
    expect(notebook.finish(cell)).to_contain_text("[rank 7] line 99999 of rank 7")


def test_the_strip_of_many_ranks_fits_a_phone_and_works_by_keyboard(notebook):
    # So many ranks do not fit a test machine, so this feeds the view what the head would.
    cell = notebook.begin(f"""
import os, time
from nbdist.display.current_view import open_view
from nbdist.protocol.status import Progress
from nbdist.output.transcript import Line, Output
hosts = {{r: {HOSTILE!r} + str(r // 8) for r in range(128)}}
states = {{r: "running" if r == 9 else "waiting in all_reduce" for r in range(128)}}
outputs = {{r: Output((Line("stdout", f"I am {{r}}"),)) for r in range(128)}}
with open_view() as view:
    while not os.path.exists("many"):
        view.update(Progress(1, 1, states=states, outputs=outputs, hosts=hosts), "")
        time.sleep(0.05)""")
    expect(cell.get_by_role("group", name=HOSTILE)).to_have_count(16)
    expect(cell.locator(".nbdist-summary")).to_contain_text("ranks 0-8,10-127")
    button(cell, re.compile("rank 0,")).focus()
    for key in ("End", "ArrowLeft", "Enter", "d", "d", "Tab"):
        notebook.page.keyboard.press(key)
    expect(rows(cell)).to_have_text(["[rank 126] I am 126"])
    expect(button(cell, "All ranks")).to_be_focused()
    size = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 420, "height": 900})
    widget = cell.locator(".nbdist")
    wait_until(lambda: widget.evaluate("e => e.clientWidth < 420"))
    assert widget.evaluate("e => e.scrollWidth <= e.clientWidth && e.clientHeight < 500")
    notebook.page.set_viewport_size(size)
    (notebook.path.parent / "many").touch()
    notebook.finish(cell)


def test_panels_agree_and_cost_nothing_once_closed_or_cleared(notebook):
    first, second = notebook.run("%nbdist panel"), notebook.run("%nbdist panel")
    notebook.run("%nbdist snapshot")
    expect(second).to_contain_text(re.compile(r"Snapshot: [\d.]+ \w+, taken \d+ s ago"))
    notebook.run("%nbdist snapshot --drop")
    expect(second).not_to_contain_text("Snapshot:")
    button(first, "Restart").click()
    button(first, "Yes, restart").click()
    expect(second).to_contain_text("Restarted 8 ranks")
    button(first, "Close the panel").click()
    expect(first).to_have_text("The nbdist panel is closed.")
    threads = (
        "import threading; print(any('nbdist-panel' in t.name for t in threading.enumerate()))"
    )
    expect(notebook.run(threads)).to_have_text("True")
    notebook.command("notebook:clear-all-cell-outputs")
    wait_until(lambda: notebook.run(threads).inner_text().strip() == "False")


def test_the_panel_works_on_a_page_too_slow_for_anywidgets_deadline(notebook):
    notebook.page.evaluate("""() => {
        window.timeout = AbortSignal.timeout;
        AbortSignal.timeout = () => {
            const deadline = new AbortController();
            queueMicrotask(() => deadline.abort());
            return deadline.signal;
        };
    }""")
    try:
        expect(notebook.run("%nbdist panel").locator("tbody tr")).to_have_count(8)
    finally:
        notebook.page.evaluate("() => { AbortSignal.timeout = window.timeout }")


def test_the_widgets_also_work_as_ordinary_widget_outputs(notebook):
    """As VS Code and Colab get them."""
    notebook.run("""from nbdist.display import front_end
detect, front_end.detect = front_end.detect, lambda: front_end.FrontEnd.OTHER""")
    try:
        expect(notebook.run("%nbdist panel").locator("tbody tr")).to_have_count(8)
        cell = notebook.begin(f"%%distributed\nprint('live')\n{wait_for('ordinary')}")
        expect(rows(cell)).to_have_text(["[ranks 0-7] live"])
    finally:
        (notebook.path.parent / "ordinary").touch()
        notebook.run("front_end.detect = detect")
    expect(notebook.finish(cell)).to_have_text("[ranks 0-7] live")


def test_a_page_that_cannot_load_anywidget_shows_live_text(jupyter):
    with jupyter.notebook() as notebook:
        notebook.page.route("**/anywidget/**", lambda route: route.abort())
        notebook.page.reload()
        notebook.wait_until_idle()
        notebook.run("%load_ext nbdist")
        cell = notebook.begin(f"%%distributed --device cpu\nprint('live')\n{wait_for('never')}")
        expect(cell.get_by_text("[ranks 0-1] live")).to_be_visible()
        expect(cell.locator(".nbdist")).to_have_count(0)


def fill_in(panel, **texts):
    expect(panel.locator("summary")).to_have_count(2)
    for heading in panel.locator("summary").all():
        heading.click()
    for name, text in texts.items():
        panel.get_by_label(f"--{name.replace('_', '-')}", exact=True).fill(text)


def test_resize_appears_when_a_node_waits(jupyter, tmp_path):
    file = tmp_path / "join.json"
    join = [sys.executable, "-m", "nbdist", "join", file]
    with contextlib.ExitStack() as nodes, jupyter.notebook() as notebook:

        def add_node():
            node = nodes.enter_context(subprocess.Popen(join, stdin=subprocess.DEVNULL))
            nodes.callback(node.terminate)

        panel = notebook.run("%load_ext nbdist\n%nbdist panel")
        expect(button(panel, "Start")).to_be_enabled()
        fill_in(panel, nproc="1", nnodes="1:2", last_call="0", join_file=str(file))
        panel.get_by_label("--device", exact=True).select_option("cpu")
        button(panel, "Start").click()
        expect(panel).to_contain_text("nbdist join")
        wait_until(file.exists)
        add_node()
        expect(panel.locator("tbody tr")).to_contain_text(["idle"])
        expect(button(panel, "Resize")).to_be_hidden()
        add_node()
        button(panel, "Resize").click()
        expect(panel.locator("tbody tr")).to_contain_text(["idle", "idle"])
        expect(button(panel, "Resize")).to_be_hidden()


def test_a_slurm_start_shows_its_queue_and_then_its_time_left(jupyter, slurm):
    with jupyter.notebook() as notebook:
        settings = f"%env SLURM_CONF={os.environ['SLURM_CONF']}"
        panel = notebook.run(f"{settings}\n%load_ext nbdist\n%nbdist panel")
        expect(button(panel, "Start")).to_be_enabled()
        fill_in(panel, nproc="1", time="10", slurm_arg="--begin=now+1hour")
        panel.get_by_label("--device", exact=True).select_option("cpu")
        button(panel, "Start").click()
        status = panel.locator(".nbdist-status")
        expect(status).to_contain_text("its start time has not come")
        job = re.search(r"Job (\d+) is PENDING", status.inner_text())[1]
        assert job in slurm.jobs()
        button(panel, "Cancel").click()
        wait_until(lambda: job not in slurm.jobs())
        panel.get_by_label("--slurm-arg").fill("")
        button(panel, "Start").click()
        expect(panel).to_contain_text(re.compile(r"job ends in \d+ min"))
        expect(panel.locator("tbody tr")).to_contain_text([re.compile(r"node\d.*MiB")])
        notebook.run("%nbdist stop")
