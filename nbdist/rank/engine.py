"""Registers the rank with an ipyparallel controller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbdist import ipp_adapter
from nbdist.identity import context
from nbdist.rank import shell


def register(connection: Mapping[str, Any]) -> None:
    own = shell.current()
    ipp_adapter.register_engine(
        connection, context().rank, own, lambda on: setattr(own, "serving_engine", on)
    )
