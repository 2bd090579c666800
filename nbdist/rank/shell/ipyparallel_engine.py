"""Registers the rank with an ipyparallel controller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbdist import ipyparallel_adapter
from nbdist.identity import context
from nbdist.rank.shell import interpreter


def register(connection: Mapping[str, Any]) -> None:
    own = interpreter.current()
    ipyparallel_adapter.register_engine(
        connection, context().rank, own, lambda on: setattr(own, "serving_engine", on)
    )
