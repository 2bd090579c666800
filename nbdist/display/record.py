"""The outputs that a finished cell leaves in a notebook."""

from __future__ import annotations

import base64
import html
import itertools
import sys
from collections.abc import Mapping, Sequence

from IPython.display import publish_display_data

from nbdist.display.text import labelled, without_colours
from nbdist.output.folding import Folded, fold_bounded
from nbdist.output.transcript import Line, Output, Shown
from nbdist.protocol.status import Note
from nbdist.text.ranges import label

_MOST_MESSAGES = 100  # for text; the server drops output above a rate
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")


def publish_notes(notes: Sequence[Note]) -> None:
    for note in notes:
        if note.warning:
            print(note.text, file=sys.stderr, flush=True)
        else:
            lines = html.escape(note.text).replace("\n", "<br>")
            quiet = f'<small class="mathjax_ignore tex2jax_ignore">{lines}</small>'
            publish_display_data({"text/plain": note.text, "text/html": quiet})


def publish_outputs(outputs: Mapping[int, Output], logs: str) -> None:
    folded = fold_bounded(outputs)
    runs = [(kind, list(run)) for kind, run in itertools.groupby(folded, _kind)]
    if sum(len(run) if kind == "value" else kind != "rich" for kind, run in runs) > _MOST_MESSAGES:
        joined = itertools.groupby(folded, lambda each: "rich" if _is_rich(each) else "stdout")
        runs = [(kind, list(run)) for kind, run in joined]
    for kind, run in runs:
        if kind in ("value", "rich"):
            for each in run:
                _publish_display(each, logs)
        else:
            text = "".join(labelled(each, logs) for each in run)
            print(text, end="", file=getattr(sys, kind), flush=True)


def as_one_output(parts: Sequence[str | Mapping[int, Output]], logs: str) -> dict[str, str]:
    """The record as one display's data, for a cell that may add no more outputs."""
    pieces: list[str | Shown] = []
    plain = []
    for part in parts:
        if isinstance(part, str):
            pieces.append(f"{part}\n")
            plain.append(f"{part}\n")
            continue
        for each in fold_bounded(part):
            plain.append(labelled(each, logs))
            if isinstance(each.item, Shown) and html_of(each.item):
                pieces += [f"{label(each.ranks)}\n", each.item]
            else:
                pieces.append(plain[-1])
    data = {"text/plain": "".join(plain).removesuffix("\n")}
    if any(isinstance(piece, Shown) for piece in pieces):
        data["text/html"] = ""
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                text = html.escape(without_colours("".join(map(str, run))))
                data["text/html"] += f"<pre>{text}</pre>"
            else:
                data["text/html"] += "".join(html_of(p) for p in run if isinstance(p, Shown))
    return data


def with_extra_outputs(data: dict[str, str], extras: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """One display's data, with these after it."""
    if not extras:
        return data
    markup = (
        data.get("text/html") or f"<pre>{html.escape(without_colours(data['text/plain']))}</pre>"
    )
    return {
        "text/plain": "\n".join(each["text/plain"] for each in (data, *extras)).lstrip("\n"),
        "text/html": markup + "".join(each["text/html"] for each in extras),
    }


def html_of(shown: Shown) -> str:
    """A display's HTML or image as markup, or nothing if it has neither."""
    if "text/html" in shown.data:
        return f"<div>{shown.data['text/html']}</div>"
    for kind in _IMAGES:
        if image := shown.data.get(kind):
            if kind.endswith("xml"):
                image = base64.b64encode(str(image).encode(errors="replace")).decode()
            about = shown.metadata.get(kind)
            width = about.get("width") if isinstance(about, dict) else None
            sized = f' width="{html.escape(str(width))}"' if width else ""
            source = html.escape(f"data:{kind};base64,{image}")
            return f'<img alt="{html.escape(shown.text)}" src="{source}"{sized}>'
    return ""


def _is_rich(folded: Folded) -> bool:
    return isinstance(folded.item, Shown) and folded.item.rich


def _kind(folded: Folded) -> str:
    if isinstance(folded.item, Shown):
        return "rich" if folded.item.rich else "value"
    return folded.item.stream if isinstance(folded.item, Line) else "stdout"


def _publish_display(folded: Folded, logs: str) -> None:
    assert isinstance(folded.item, Shown)
    data = dict(folded.item.data)
    if folded.item.rich:
        print(label(folded.ranks), flush=True)
    else:
        data["text/plain"] = labelled(folded, logs).removesuffix("\n")
    publish_display_data(data, dict(folded.item.metadata))
