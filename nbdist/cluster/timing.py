"""The methods of `Cluster` that time its links."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbdist.cluster.handle import Handle
from nbdist.errors import ClusterError
from nbdist.options.parser import read_keywords

if TYPE_CHECKING:
    from nbdist.display.views import View
    from nbdist.timings.collectives import CollectivesResult
    from nbdist.timings.options import SweepOptions
    from nbdist.timings.p2p import P2PResult
    from nbdist.timings.trace import Trace

_CONDUCTING = "nbdist.head.timings"


class Timing(Handle):
    def p2p(self, **options: Any) -> P2PResult:
        """Time sends between pairs of ranks: `p2p(sizes=[40000, "1MiB"], pairs=[(0, 1)])`.

        The options are sizes, pairs, backend, budget and window, as for `%nbdist p2p`.
        """
        from nbdist.timings.options import P2P_OPTIONS, P2POptions

        result: P2PResult = measure(self, "p2p", P2POptions(**read_keywords(options, P2P_OPTIONS)))
        return result

    def collectives(self, **options: Any) -> CollectivesResult:
        """Time all_reduce, all_gather, reduce_scatter, broadcast and all_to_all over sizes.

        The options are sizes, ops, ranks, backend and budget, as for `%nbdist collectives`.
        """
        from nbdist.timings.options import COLLECTIVE_OPTIONS, CollectiveOptions

        checked = CollectiveOptions(**read_keywords(options, COLLECTIVE_OPTIONS))
        result: CollectivesResult = measure(self, "collectives", checked)
        return result

    @property
    def trace(self) -> Trace | None:
        """The trace of the latest cell that ran with --trace."""
        found: Trace | None = self.request(f"{_CONDUCTING}.trace:latest")
        return found


def measure(cluster: Handle, name: str, options: SweepOptions, view: View | None = None) -> Any:
    return cluster.perform(f"{_CONDUCTING}.{name}:run", view, options=options).value


@contextlib.contextmanager
def showing_trace(cluster: Handle, view: View, traced: bool = True) -> Iterator[None]:
    """Have the view show the trace of the cell that it follows, however that cell ends."""
    try:
        yield
    finally:
        with contextlib.suppress(ClusterError):  # the cell's own error says that the head is gone
            latest = f"{_CONDUCTING}.trace:latest"
            if traced and (trace := cluster.request(latest, operation=view.operation)):
                view.exhibits.append(trace.bundle())
