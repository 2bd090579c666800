"""`%%distributed` and `%nbdist`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

from nbdist.cluster import session
from nbdist.display.current_view import open_view
from nbdist.errors import OptionError
from nbdist.notebook import hints, routing
from nbdist.options.cell import CELL_OPTIONS, CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import describe_options, read_arguments, split_line

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_CLUSTER_HELP = f"Cluster options:\n{describe_options(CLUSTER_OPTIONS)}"
_DISTRIBUTED_HELP = f"""\
Run this cell on every rank: %%distributed [options]

The first such cell starts the cluster. Later ones reuse it and its variables, with the same
cluster options or none. Every rank has torch, dist, rank, local_rank, world_size and device.
$name and {{expr}} expand on the option line.

Cell options:
{describe_options(CELL_OPTIONS)}

{_CLUSTER_HELP}"""


def _shell() -> InteractiveShell:
    shell = get_ipython()
    assert shell is not None
    return shell


def distributed(line: str, cell: str | None = None) -> None:
    argv = split_line(line)
    if "--help" in argv:
        print(_DISTRIBUTED_HELP)
        return
    if cell is None:
        raise OptionError(
            "%%distributed takes two percent signs and must be the first line of its cell, with "
            "the code below it.\nTo start ranks without running anything, use %nbdist start."
        )
    given, _ = read_arguments(argv, (*CELL_OPTIONS, *CLUSTER_OPTIONS))
    options = CellOptions(**{o.name: given.pop(o.name) for o in CELL_OPTIONS if o.name in given})
    if options.safe_steps and not session.current():  # the cell that starts the cluster sets it
        given["safe_steps"] = options.safe_steps
    if session.showed_dry_run(given):
        return
    if options.background:
        session.ensure(given, options).begin_cell(cell, options)
        return
    whole_cell = routing.whole_cell_is_for_ranks()
    with open_view(owns_cell=whole_cell) as view, hints.suggesting_push(_shell().user_ns):
        session.ensure(given, options, view).run_cell(cell, options, view)


distributed.__doc__ = _DISTRIBUTED_HELP


def local(line: str, cell: str) -> None:
    """Run this cell in the notebook's own kernel, even under %nbdist auto on."""
    read_arguments(split_line(line), ())
    _shell().run_cell(cell).raise_error()


class NbdistMagic:
    """An object, so that the commands are imported only when one or their help is asked for."""

    __name__ = "nbdist"

    def __call__(self, line: str) -> Any:
        from nbdist.notebook.commands import NOTEBOOK

        name, *argv = split_line(line) or ["--help"]
        if name in ("help", "-h", "--help"):
            print(self.getdoc())
        elif "--help" in argv:
            print(NOTEBOOK.help(name))
        else:
            return NOTEBOOK.run(name, argv, _shell().user_ns, routing.cell_assigns_magic())
        return None

    def getdoc(self) -> str:
        from nbdist.notebook.commands import NOTEBOOK

        own = [
            f"Options of {name}:\n{describe_options(options)}"
            for name, command in NOTEBOOK.commands.items()
            if (options := [each for each in command.options if each not in CLUSTER_OPTIONS])
        ]
        usage = "Control the cluster: %nbdist COMMAND [options]. %nbdist COMMAND --help says more."
        return "\n\n".join([usage, NOTEBOOK.summary(), _CLUSTER_HELP, *own])
