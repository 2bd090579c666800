import sys

import pytest

from nbdist.display import views
from nbdist.display.terminal_view import TerminalView
from nbdist.output.events import Display, Text
from nbdist.output.transcript import Transcript
from nbdist.protocol.status import Note, Progress


@pytest.fixture
def show(monkeypatch):
    """Has two ranks say the same, with a look after each event."""
    monkeypatch.setattr(views, "QUIET_SECONDS", -1)

    def show(*events, **progress):
        transcript = Transcript(100)
        view = TerminalView()
        for event in events:
            transcript.add(Text("stdout", event) if isinstance(event, str) else event)
            outputs = dict.fromkeys((0, 1), transcript.output())
            states = dict.fromkeys((0, 1), "running")
            view.update(Progress(1, 1, states=states, outputs=outputs, **progress), "logs")
        return view

    return show


def test_lines_are_printed_once_and_before_the_end(show, capsys):
    view = show("a\n", "b", "c\nd")
    assert capsys.readouterr().out == "[ranks 0-1] a\n[ranks 0-1] bc\n"
    view.show_record()
    assert capsys.readouterr().out == "[ranks 0-1] d\n"


def test_a_flood_says_how_much_was_left_out(show, capsys):
    show("first\n", "x\n" * 1000, "last\n").show_record()
    lines = capsys.readouterr().out.splitlines()
    assert lines[10].startswith("[ranks 0-1] … 981 lines left out.")
    assert (lines[0], lines[-1], len(lines)) == ("[ranks 0-1] first", "[ranks 0-1] last", 22)


def test_an_updated_display_is_printed_again(show, capsys):
    show(Display({"text/plain": "1"}, {}, "d"), Display({"text/plain": "2"}, {}, "d", True))
    assert capsys.readouterr().out == "[ranks 0-1] 1\n[ranks 0-1] 2\n"


def test_a_note_is_printed_without_waiting_for_output(show, capsys):
    show("", "", notes=(Note("careful"),))
    assert capsys.readouterr().err == "careful\n"


def test_a_terminal_shows_progress_bars_in_place(show, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    view = show("\r10%", "\r20%", status="Working")
    screen = Transcript()
    screen.add(Text("stdout", capsys.readouterr().err))
    assert [line.text for line in screen.output().entries] == ["[ranks 0-1] 20%", "Working"]
    view.show_record()
    printed = capsys.readouterr()
    screen.add(Text("stdout", printed.err + printed.out))
    assert [line.text for line in screen.output().entries] == ["[ranks 0-1] 20%"]
