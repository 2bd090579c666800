"""Every error that nbdist raises. A message gives the fact, the cause and the fix."""

from collections.abc import Sequence
from dataclasses import dataclass

IF_SAVED = "If you have a save, %nbdist load DIR brings it back."


class Error(Exception):
    """The base of all of nbdist's errors."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our frames.
        return str(self).splitlines()


class OptionError(Error, ValueError):
    """An option is unknown, malformed, or at odds with another or with the machine."""


class StartError(Error):
    """The cluster could not start."""


class ClusterError(Error):
    """The cluster cannot do what was asked: it is stopped, broken or busy."""


class CommAborted(ClusterError):
    """A call on a group that has been closed to free the ranks."""

    def __init__(
        self, message: str = "nbdist has closed this process group to free the ranks."
    ) -> None:
        super().__init__(message)


def fault_error(fault: str, way_back: str = "") -> ClusterError:
    """The error for a cluster that has lost something that all its ranks depend on."""
    return ClusterError(f"{fault}\nRun %nbdist restart to get new ranks.\n{way_back}".rstrip())


class TransferError(Error):
    """A variable could not be pushed or pulled."""


@dataclass(frozen=True)
class Failure:
    """One distinct exception, and the ranks that raised it."""

    ranks: tuple[int, ...]
    name: str
    message: str
    traceback: str
    line: int | None = None  # in the cell
    where: str = ""  # the user's innermost line, as in "line 7 of cell 1, in step"
    cause: "Failure | None" = None  # the first error of its chain, if that is another one


class RankError(Error):
    """Code failed on at least one rank."""

    def __init__(self, message: str, failures: Sequence[Failure] = (), report: str = "") -> None:
        super().__init__(message)
        self.failures = tuple(failures)
        self.report = report or message  # the message with the ranks' tracebacks

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that raised."""
        return tuple(sorted({rank for failure in self.failures for rank in failure.ranks}))

    def _render_traceback_(self) -> list[str]:
        return self.report.splitlines()


class Interrupted(KeyboardInterrupt):
    """The user interrupted the ranks. Not an Error, so that `except Exception` lets it pass."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()
