"""Puts a picture into a notebook's HTML.

It is an image, which needs no trust and no kernel. Where scripts may run, explorer.js puts the SVG
itself in the image's place, so that it follows the notebook's theme and answers the pointer.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any


def figure(svg: str, exploration: Mapping[str, Any] | None = None) -> str:
    if not svg:
        return ""
    source = base64.b64encode(svg.encode()).decode()
    data = json.dumps(exploration, separators=(",", ":")).replace("<", "\\u003c")
    script = resources.files(__package__).joinpath("explorer.js").read_text(encoding="utf-8")
    return (
        '<div class="nbdist-figure">'
        f'<img alt="A chart of the figures below" src="data:image/svg+xml;base64,{source}">'
        f'<script type="application/json">{data}</script></div><script>{script}</script>'
    )
