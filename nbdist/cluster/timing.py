"""Runs a sweep for a command."""

from __future__ import annotations

from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.display.views import View


def measure(cluster: Cluster, name: str, options: object, view: View | None = None) -> Any:
    return cluster.perform(f"nbdist.head.timings.{name}:run", view, options=options).value
