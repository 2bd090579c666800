import json

import pytest
from live_kernel import Cell

LAB = {"cellId": "a", "deletedCells": []}
VS_CODE = {"cellId": "vscode-notebook-cell:a"}
WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def gate(tmp_path):
    """A file that ends a cell once it exists, and the code that waits for it."""
    path = tmp_path / "go"
    return path, f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)\n"


def begin_as(front_end, kernel, code):
    content = {"code": code, "silent": False, "stop_on_error": False}
    request = kernel.client.session.msg("execute_request", content, metadata=front_end)
    kernel.client.shell_channel.send(request)
    kernel._cells.append(cell := Cell(request["header"]["msg_id"]))
    return cell


def contents(cell, kind):
    return [message["content"] for message in cell.messages if message["msg_type"] == kind]


def sent_to_widget(cell):
    return json.dumps(contents(cell, "comm_msg"))


@pytest.mark.parametrize("front_end", [{}, LAB, VS_CODE])
def test_live_text_is_there_for_any_client_and_gives_way_to_the_record(kernel, gate, front_end):
    cell = begin_as(front_end, kernel, f"%%distributed\nprint('early')\n{gate[1]}print(rank)")
    kernel.follow(cell, lambda _: "[ranks 0-2] early" in cell.text)
    gate[0].touch()
    kernel.finish(cell)
    assert {output["output_type"] for output in cell.outputs} == {"stream"}
    assert cell.stdout == "[ranks 0-2] early\n[rank 0] 0\n[rank 1] 1\n[rank 2] 2\n"
    opened, closed = (
        {c["comm_id"] for c in contents(cell, k)} for k in ("comm_open", "comm_close")
    )
    assert opened == closed
    assert bool(opened) == bool(front_end)
    assert (WIDGET in json.dumps(contents(cell, "update_display_data"))) == (front_end is VS_CODE)


def test_widgets_can_be_switched_off(kernel, gate):
    kernel.run("%env NBDIST_WIDGETS=0")
    try:
        cell = begin_as(LAB, kernel, f"%%distributed\nprint('early')\n{gate[1]}")
        kernel.follow(cell, lambda _: "early" in cell.text)
        gate[0].touch()
        assert not contents(kernel.finish(cell), "comm_open")
        kernel.run("%env NBDIST_WIDGETS=never")
        assert "takes 0 or 1" in kernel.fail("%%distributed\n1").error
    finally:
        kernel.run("import os; del os.environ['NBDIST_WIDGETS']")


def test_a_line_and_a_picture_are_sent_to_the_widget_once(kernel, gate):
    code = f"""%%distributed
import time
from IPython.display import HTML
print('first line'); display(HTML('<i>picture</i>'))
for step in range(15):
    print('step', step); time.sleep(0.1)
{gate[1]}"""
    cell = begin_as(LAB, kernel, code)
    kernel.follow(cell, lambda _: "step 14" in sent_to_widget(cell))
    gate[0].touch()
    kernel.finish(cell)
    assert sent_to_widget(cell).count("<i>picture</i>") == 1
    assert 1 <= sent_to_widget(cell).count("first line") <= 3  # again if more ranks join it


def test_equal_displays_are_folded_and_others_labelled(kernel):
    cell = kernel.run("""%%distributed
from IPython.display import HTML, clear_output
print('gone'); clear_output(wait=True)
display(HTML('<b>all</b>'))
handle = display(HTML('old'), display_id=True)
handle.update(HTML(f'<b>{rank // 2}</b>'))
rank > 0""")
    shown = [o.get("text") or o["data"].get("text/html") or o["data"] for o in cell.outputs]
    assert shown == [
        *("[ranks 0-2]\n", "<b>all</b>", "[ranks 0-1]\n", "<b>0</b>"),
        {"text/plain": "[rank 0] False"},
        *("[rank 2]\n", "<b>1</b>"),
        {"text/plain": "[ranks 1-2] True"},
    ]


def test_many_values_do_not_become_many_messages(kernel):
    cell = kernel.run("%%distributed\nfor n in range(500): display((rank, n))")
    assert len(cell.outputs) + sum(each["msg_type"] == "stream" for each in cell.messages) < 10
    assert len(cell.text.splitlines()) == 1500


BACKGROUND = """
import threading, nbdist
from nbdist.display.current_view import open_view
from nbdist.options.cell import CellOptions
view = open_view(background=True)
def work():
    try:
        with view:
            nbdist.current().run_cell({code!r}, CellOptions(), view)
    except nbdist.Error:
        pass
thread = threading.Thread(target=work)
thread.start()
"""


@pytest.mark.parametrize("front_end", [{}, LAB])
def test_a_background_view_keeps_everything_in_its_own_cell(kernel, gate, front_end):
    code = f"{gate[1]}from IPython.display import HTML\nprint('<late>')\ndisplay(HTML('<hr>'))\n1/0"
    cell = kernel.finish(begin_as(front_end, kernel, BACKGROUND.format(code=code)))
    made = len(cell.outputs)
    later = kernel.run(f"open({str(gate[0])!r}, 'w').close(); thread.join()")
    assert later.outputs == []
    assert len(cell.outputs) == made
    assert cell.text.startswith("[ranks 0-2] <late>\n")
    assert "ZeroDivisionError" in cell.text
    assert "&lt;late&gt;\n[ranks 0-2]\n</pre><div><hr>" in cell.outputs[-1]["data"]["text/html"]
