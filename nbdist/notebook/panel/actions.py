"""What the panel's buttons do. Each gives a line that says how it went."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nbdist.cluster import session
from nbdist.cluster.dry_run import rehearse
from nbdist.display.status import headline
from nbdist.notebook.panel.readings import Readings
from nbdist.options import presets


def start(given: Mapping[str, Any]) -> str:
    if (options := presets.resolve(given)).dry_run:
        said: list[str] = []
        rehearse(options, said.append)
        return "\n".join(said)
    return f"Started {headline(session.ensure(given).status())}."


def _restart(readings: Readings) -> str:
    readings.cluster.restart()
    return f"Restarted {headline(readings.cluster.status())}."


def _stop(readings: Readings) -> str:
    elsewhere = readings.cluster.is_driven_elsewhere()
    readings.cluster.stop()
    return "Another kernel drives the cluster, so it was left running." if elsewhere else "Stopped."


def _p2p(readings: Readings) -> str:
    readings.timings = readings.cluster.p2p().html()
    return ""


def _collectives(readings: Readings) -> str:
    readings.timings = readings.cluster.collectives().html()
    return ""


ON_A_CLUSTER: Mapping[str, Callable[[Readings], str]] = {
    "heal": lambda readings: readings.cluster.heal(),
    "resize": lambda readings: readings.cluster.resize(),
    "restart": _restart,
    "stop": _stop,
    "p2p": _p2p,
    "collectives": _collectives,
}
