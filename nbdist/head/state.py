"""All that the head knows about its cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path

from nbdist.errors import fault_error
from nbdist.head.nodes import Nodes
from nbdist.head.operation import Operation
from nbdist.head.ranks import Ranks
from nbdist.options.cluster import ClusterOptions


class Head:
    def __init__(self, cluster_id: str, folder: Path) -> None:
        self.id = cluster_id
        self.folder = folder
        self.options = ClusterOptions()
        self.backend = "none"  # as torch was given it
        self.store = ("", 0)
        self.generation = 0  # of the process groups
        self.cells = 0
        self.fault = ""  # why no cell can run until a restart
        self.faulted = asyncio.Event()
        self.operations: dict[int, Operation] = {}  # those unfinished, and the latest few
        self.turn = asyncio.Lock()  # operations run one at a time
        self.leaving = asyncio.Event()
        self.before_restart: list[Callable[[], None]] = []  # each is called once, also at the end
        self.ranks = Ranks(folder)
        self.nodes = self.ranks.nodes = Nodes(folder, self.ranks.on_event, self.report_fault)

    def report_fault(self, reason: str) -> None:
        """Something that all ranks depend on is gone."""
        self.fault = self.fault or reason
        self.faulted.set()
        self.ranks.fail_calls(fault_error(self.fault))

    def require_sound(self) -> None:
        if self.fault:
            raise fault_error(self.fault)

    def drop_ranks(self) -> None:
        self.ranks.forget()
        while self.before_restart:
            self.before_restart.pop()()
