"""The base of `Cluster`: the three ways in which all its other methods reach the head."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.cluster import interrupts, operations
from nbdist.cluster.connection import HeadConnection
from nbdist.display.views import View, open_view
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.status import ClusterStatus, Progress

_ASK_SECONDS = 3.0


class Handle:
    def __init__(self, link: HeadConnection, options: ClusterOptions) -> None:
        self.options = options
        self._head = link

    @property
    def id(self) -> str:
        return self._head.process.id

    def status(self, detailed: bool = False) -> ClusterStatus:
        """A detailed one also asks Slurm afresh, and lists the ports that are open."""
        status: ClusterStatus = self.request("nbdist.head.status:status", detailed=detailed)
        return status

    @property
    def world_size(self) -> int:
        return len(self.status().ranks)

    def request(self, function: str, /, **kwargs: Any) -> Any:
        """Call a function of the head that answers at once, even during a cell."""
        return self._head.call(function, **kwargs)

    def ask(
        self,
        function: str,
        kwargs: Mapping[str, Any],
        ranks: Sequence[int] | None = None,
        seconds: float = _ASK_SECONDS,
    ) -> list[Any]:
        """Call a function on the ranks' side threads. A rank that holds its GIL cannot answer."""
        return self._head.ask_ranks(function, kwargs, ranks, seconds)

    def perform(self, function: str, view: View | None = None, /, **kwargs: Any) -> Progress:
        """Have the head carry out an operation. Shows its progress and passes interrupts on."""
        shown = contextlib.nullcontext(view) if view else open_view()
        with shown as view, interrupts.counted() as asked:
            view.cluster = self
            progress = operations.begin(self._head, function, kwargs, operations.LOOK_SECONDS)
            return operations.follow(
                self._head, progress, view, asked, self.options.keep is not None
            )
