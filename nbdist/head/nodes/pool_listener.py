"""What the pool of nodes tells the head."""

from typing import Protocol

from nbdist.head.nodes.agents import AgentHandle


class PoolListener(Protocol):
    @property
    def has_ranks(self) -> bool: ...

    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None: ...

    def report_fault(self, reason: str, root_cause: bool = False) -> None: ...

    def nodes_changed(self, loss: str) -> None:
        """A member is lost, for this reason, or a node has come."""

    def silence_changed(self, node: AgentHandle) -> None:
        """A member has fallen silent, or is back."""

    def process_ended(self, node: AgentHandle, process: str, fact: str) -> None:
        """The store or a fork server."""

    def signalled(self, who: str, number: int) -> None:
        """A process has outlasted a signal, so that the variables can be saved."""
