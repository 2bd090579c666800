import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbdist.output.ansi import LONGEST_LINE
from nbdist.output.events import Clear, Display, Text
from nbdist.output.transcript import Line, Transcript

RED, RESET, UP = "\x1b[31m", "\x1b[0m", "\x1b[A"


def said(*events, ranks=1):
    transcript = Transcript(ranks)
    for event in events:
        transcript.add(Text("stdout", event) if isinstance(event, str) else event)
    return transcript.output()


def texts(*events):
    return [entry.text for entry in said(*events).entries]


def value(text, **more):
    return Display({"text/plain": text}, **more)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a\n\nb", ["a", "", "b"]),
        ("a\r\nb\r\n", ["a", "b"]),
        ("10%\r20%\r30%\r", ["30%"]),
        ("long line\rshort\n", ["shortline"]),
        ("long line\r\x1b[Kshort\n", ["short"]),
        ("long line\x1b[2K\rshort\n", ["short"]),
        ("bar\r   \r", []),
        ("bar bar\r       \rok\n", ["ok"]),
        ("wait |\b/\b-\n", ["wait -"]),
        ("\x1b[?25lhidden cursor\x1b[?25h\n", ["hidden cursor"]),
        (f"{RED}bar{RESET}\r{RESET}\n", [f"{RED}bar{RESET}"]),
        (f"{RED}one\ntwo{RESET}\nthree\n", [f"{RED}one{RESET}", f"{RED}two{RESET}", "three"]),
        (f"{RED}one\x1b[39m\ntwo\n", [f"{RED}one\x1b[39m{RESET}", "two"]),
        (f"\router 0\n\rinner 0{UP}\n\rinner 1{UP}\router 1", ["outer 1", "inner 1"]),
        (f"\router\n\rinner{UP}\n\r     \r{UP}\router 1\nend\n", ["outer 1", "end"]),
        ("a\nb\n\x1b[2Ac\nd\n", ["c", "d"]),
        (f"{UP}top\n", ["top"]),
    ],
)
def test_text_reads_as_on_a_terminal(text, lines):
    assert texts(text) == lines


PIECES = ["a", "bb ", "\n", "\n", "\r", "\b", RED, RESET, UP, "\x1b[K", "\x1b[2K", "\x1b", "[", "é"]
BIG_PIECES = ["x\n" * 70, "y" * (LONGEST_LINE - 2), "z" * 9000 + "\n"]
written = st.lists(st.sampled_from(PIECES + BIG_PIECES), max_size=25).map("".join)
other_events = st.sampled_from(
    [Clear(True), Clear(False), value("v", display_id="d"), value("w", display_id="d", update=True)]
)
events = st.lists(st.builds(Text, st.sampled_from(["stdout", "stderr"]), written) | other_events)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(events, st.randoms())
def test_the_result_does_not_depend_on_how_text_is_cut(whole, random):
    cut = []
    for event in whole:
        if isinstance(event, Text):
            size = len(event.text)
            near_codes = [i + 1 for i, each in enumerate(event.text) if each in "\x1b[\b"]
            places = [random.randint(0, size) for _ in range(5)] + near_codes[::2]
            ends = sorted([0, size, *places])
            cut += [Text(event.stream, event.text[a:b]) for a, b in itertools.pairwise(ends)]
        else:
            cut.append(event)
    assert said(*cut, ranks=100) == said(*whole, ranks=100)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.text(st.characters(exclude_characters="\r\b\x1b")))
def test_plain_lines_are_kept_exactly(text):
    assert said(text + "\n").text("stdout") == text + "\n"


@pytest.mark.parametrize("ranks", [1, 8, 512])
@pytest.mark.parametrize("width", [1, 5000])
def test_a_flood_keeps_both_ends_and_counts_the_rest(ranks, width):
    lines = [f"{number:{width}}" for number in range(3000)]
    output = said(*(f"{line}\n" for line in lines), ranks=ranks)
    head, tail = ([line.text for line in end] for end in (output.head, output.tail))
    assert head == lines[: len(head)]
    assert tail == lines[-len(tail) :]
    assert len(head) + output.left_out + len(tail) == len(lines)
    assert 2 <= len(head + tail) <= 400
    assert len("".join(head + tail)) <= 400_000


def test_an_endless_line_and_a_huge_value_are_cut():
    line, shown = texts(*["x" * 100_000] * 10, value("y" * 10**7))
    assert line == "x" * LONGEST_LINE + " … 980,000 more characters"
    assert shown.endswith("y … 9,600,000 more characters")


def test_a_flood_of_pictures_is_bounded():
    pictures = [Display({"text/plain": str(n), "image/png": "A" * 2**20}) for n in range(20)]
    output = said(*pictures, ranks=8)
    assert [entry.text for entry in output.entries] == ["0", "19"]
    assert output.left_out == 18


def test_streams_keep_their_own_unfinished_lines():
    output = said("a", Text("stderr", "warning\n"), "b\n")
    assert output.entries == (Line("stderr", "warning"), Line("stdout", "ab"))


def test_a_display_follows_the_text_before_it_but_a_progress_bar_is_kept_once():
    assert texts("title", value("v"), "more\n") == ["title", "v", "more"]
    assert texts("\r0%", "\r50%", value("v"), "\r100%\n") == ["v", "100%"]


def test_clear_output_can_wait_for_the_next_output():
    assert texts("old\n", Clear(wait=True)) == ["old"]
    assert texts("old\n", Clear(wait=True), "new\n") == ["new"]
    assert texts("old\n", Clear(wait=False)) == []


def test_an_update_replaces_its_display_in_place():
    first, update = value("1", display_id="d"), value("2", display_id="d", update=True)
    assert texts(first, "line\n", update) == ["2", "line"]
    assert texts(first, Clear(wait=False), update) == []


def test_an_update_of_an_earlier_cells_display_shows_once():
    assert texts(*(value(n, display_id="d", update=True) for n in "123")) == ["3"]


def test_equal_pictures_are_equal_at_any_address_and_lose_their_widget():
    def picture(address):
        widget = {"application/vnd.jupyter.widget-view+json": {"model_id": address}}
        return Display({"text/plain": f"<Plot at {address}>", "image/png": "AAAA", **widget})

    assert said(picture("0x10")) == said(picture("0x2f"))
    assert said(picture("0x10")).head[0].data == {"text/plain": "<Plot>", "image/png": "AAAA"}


@pytest.mark.parametrize("piece", [7, 5000, 10**6])
def test_the_whole_text_of_each_stream_has_the_middle_of_a_flood(piece):
    text, transcript = "".join(f"{i}\n" for i in range(3001)) + "end", Transcript(8)
    for start in range(0, len(text), piece):
        for stream in ("stdout", "stderr"):
            transcript.add(Text(stream, text[start : start + piece]))
    output = transcript.output(whole=True)
    assert output.left_out and output.text("stdout") == output.text("stderr") == text


def test_a_middle_that_is_too_large_to_keep_is_counted_in_its_place():
    transcript = Transcript(1024)
    for _ in range(100):
        transcript.add(Text("stdout", "123456789\n" * 100))
    lines = transcript.output(whole=True).text("stdout").splitlines()
    (gap,) = (line for line in lines if "lines left out" in line)
    assert int(gap.split()[1].replace(",", "")) + len(lines) - 1 == 10_000
