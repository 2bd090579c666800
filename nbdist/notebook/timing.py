"""What `%nbdist p2p` and `%nbdist collectives` both do."""

from __future__ import annotations

from IPython.display import display

from nbdist.cluster import session
from nbdist.cluster.timing import measure
from nbdist.display.current_view import open_view
from nbdist.errors import OptionError
from nbdist.timings.command import Command
from nbdist.timings.stored import Timings


def run(command: Command, argv: list[str]) -> Timings:
    """Gives the result, which displays itself unless it is assigned."""
    request = command.read(argv)
    with open_view() as view:
        cluster = session.ensure(request.cluster, view=view)
        result: Timings = measure(cluster, command.name, request.sweep, view)
    if request.save:
        result.save(request.save)
    if request.earlier:
        try:
            display(result.compare(request.earlier))
        except OptionError:
            display(result)  # it must not be lost with the comparison
            raise
    return result
