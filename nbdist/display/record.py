"""The outputs that a finished cell leaves in a notebook."""

from __future__ import annotations

import html
import itertools
import sys
from collections.abc import Mapping, Sequence

from IPython.display import publish_display_data

from nbdist.display.folding import Folded, fold, items_of
from nbdist.display.text import labelled
from nbdist.messages import Display
from nbdist.ranges import label
from nbdist.reports import Note
from nbdist.transcript import Line, Output

_MOST_STREAM_SWITCHES = 100  # each is a message, and the server drops output above a rate


def publish_notes(notes: Sequence[Note]) -> None:
    for note in notes:
        if note.warning:
            print(note.text, file=sys.stderr, flush=True)
        else:
            quiet = f"<small>{html.escape(note.text)}</small>"
            publish_display_data({"text/plain": note.text, "text/html": quiet})


def publish_outputs(outputs: Mapping[int, Output], logs: str) -> None:
    folded = fold({rank: items_of(output) for rank, output in outputs.items()})
    runs = [(kind, list(run)) for kind, run in itertools.groupby(folded, _kind)]
    if len(runs) > _MOST_STREAM_SWITCHES:
        by_text = itertools.groupby(folded, lambda each: _kind(each).replace("stderr", "stdout"))
        runs = [(kind, list(run)) for kind, run in by_text]
    for kind, run in runs:
        if kind == "display":
            for each in run:
                _publish_display(each, logs)
        else:
            text = "".join(labelled(each, logs) for each in run)
            print(text, end="", file=getattr(sys, kind), flush=True)


def _kind(folded: Folded) -> str:
    if isinstance(folded.item, Display):
        return "display"
    return folded.item.stream if isinstance(folded.item, Line) else "stdout"


def _publish_display(folded: Folded, logs: str) -> None:
    assert isinstance(folded.item, Display)
    data = dict(folded.item.data)
    data.pop("application/vnd.jupyter.widget-view+json", None)  # its model is on the rank
    if len(data) == 1:
        data["text/plain"] = labelled(folded, logs).removesuffix("\n")
    else:
        print(label(folded.ranks), flush=True)
    publish_display_data(data, dict(folded.item.metadata))
