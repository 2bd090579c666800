import itertools
import os
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from nbdist.output.events import Display, Text
from nbdist.protocol.frames import FrameReader, FrameWriter

pieces = st.one_of(
    st.tuples(st.sampled_from(["stdout", "stderr"]), st.text(min_size=1), st.sampled_from([1, 40])),
    st.tuples(st.just("display"), st.text(max_size=5), st.sampled_from([1, 2000])),
)


def joined(events):
    merged = []
    for stream, run in itertools.groupby(events, lambda event: getattr(event, "stream", None)):
        alike = list(run)
        merged += [Text(stream, "".join(event.text for event in alike))] if stream else alike
    return merged


@given(st.lists(pieces, max_size=6), st.integers(1, 5000))
def test_text_and_events_keep_their_order_however_the_pipe_is_read(said, size):
    with tempfile.TemporaryFile() as file:  # conda's Python may lack os.memfd_create
        descriptor = os.dup(file.fileno())
    writer = FrameWriter(descriptor)
    expected = []
    for kind, text, times in said:
        event = (
            Display({"text/plain": text * times}) if kind == "display" else Text(kind, text * times)
        )
        expected.append(event)
        if kind == "display":
            writer.write_event(event)
        elif kind == "stderr":
            writer.write_stderr(event.text.encode())
        else:
            os.write(descriptor, event.text.encode())
    data = os.pread(descriptor, 2**22, 0)
    os.close(descriptor)
    reader = FrameReader(os.getpid())
    events = [
        e for start in range(0, len(data), size) for e in reader.feed(data[start : start + size])
    ]
    assert joined(events) == joined(expected)


def test_bytes_that_are_not_utf8_are_shown_escaped():
    reader = FrameReader(1)
    events = reader.feed(b"a\xe9b\xff") + reader.finish()
    assert joined(events) == [Text("stdout", "a\\xe9b\\xff")]
