"""What a rank prints, displays and clears."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Text:
    stream: str  # "stdout" or "stderr"
    text: str


@dataclass(frozen=True)
class Display:
    data: Mapping[str, Any]  # by MIME type, always with text/plain
    metadata: Mapping[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    wait: bool
