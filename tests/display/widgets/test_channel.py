from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbdist.display.widgets.channel import edits

rows = st.lists(st.sampled_from("abcdef").map(lambda text: ("0", "stdout", text, "")))


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(rows, rows)
def test_edits_turn_the_old_rows_into_the_new_and_repeat_none(old, new):
    script = edits(old, new)
    made = [row for e in script for row in (old[e[0] : e[1]] if isinstance(e, list) else [e])]
    assert made == new
    for row in set(new):
        assert script.count(row) == max(0, new.count(row) - old.count(row))


def test_the_widgets_of_ended_cells_leave_nothing_in_the_kernel(warm_kernel):
    cell = warm_kernel.run("""
import gc, comm, ipywidgets
from unittest.mock import patch
from nbdist.display import notebook_view
from nbdist.protocol.status import Progress

def alive():
    gc.collect()
    widgets = sum(issubclass(type(each), ipywidgets.Widget) for each in gc.get_objects())
    return widgets, len(comm.get_comm_manager().comms)

before = alive()
with patch.dict("os.environ", NBDIST_WIDGETS="1"):
    for _ in range(100):
        with notebook_view.NotebookView(owns_cell=True) as view:
            view.update(Progress(1, 1, states={0: "running"}), "")
            view.make_way_for_prompt()  # has the widget shown at once
del view
assert all(now <= then for now, then in zip(alive(), before))""")
    assert any(message["msg_type"] == "comm_open" for message in cell.messages)
