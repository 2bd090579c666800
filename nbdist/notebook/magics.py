"""`%%distributed`, `%%local` and `%nbdist`, and all else that `%load_ext nbdist` adds."""

import contextlib
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from nbdist.cluster import session
from nbdist.display.current_view import open_view
from nbdist.errors import Error, OptionError, RankError
from nbdist.identity import RANK_NAMES
from nbdist.notebook import completion, routing
from nbdist.options.cell import CELL_OPTIONS, CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.expression import split_expression
from nbdist.options.parser import describe_options, read_arguments, split_line
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_CLUSTER_HELP = f"Cluster options:\n{describe_options(CLUSTER_OPTIONS)}"
_DISTRIBUTED_HELP = f"""\
Run this cell on every rank: %%distributed [options]

The first such cell starts the cluster. Later ones reuse it and its variables, with the same
cluster options or none. Every rank has torch, dist, rank, local_rank, world_size and device.
$name and {{expr}} expand on the option line.

Cell options:
{describe_options(CELL_OPTIONS)}

{_CLUSTER_HELP}"""

_MISSING = re.compile(r"name '(\w+)' is not defined")


def load_ipython_extension(shell: InteractiveShell) -> None:
    shell.register_magic_function(distributed, "line_cell")
    shell.register_magic_function(local, "cell")
    shell.register_magic_function(NbdistMagic(), "line")
    shell.input_transformers_cleanup.append(routing.Router(shell))
    for event, callback in _CELL_EVENTS:
        shell.events.register(event, callback)
    if kernel := getattr(shell, "kernel", None):
        completion.install(kernel)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """The cluster stays, so that %reload_ext costs no variables."""
    transformers = shell.input_transformers_cleanup
    transformers[:] = [each for each in transformers if not isinstance(each, routing.Router)]
    for event, callback in _CELL_EVENTS:
        shell.events.unregister(event, callback)
    routing.forget_cells()
    if kernel := getattr(shell, "kernel", None):
        completion.uninstall(kernel)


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
    with open_view(owns_cell=whole_cell) as view, _suggesting_push():
        session.ensure(given, options, view).run_cell(cell, options, view)


distributed.__doc__ = _DISTRIBUTED_HELP


def local(line: str, cell: str) -> None:
    """Run this cell in the notebook's own kernel, even under %nbdist auto on."""
    read_arguments(split_line(line), ())
    InteractiveShell.instance().run_cell(cell).raise_error()


class NbdistMagic:
    """An object, so that the commands are imported only when one or their help is asked for."""

    __name__ = "nbdist"

    def __init__(self) -> None:
        no_var_expand(self)  # it would fill in the braces of an expression

    def __call__(self, line: str) -> Any:
        from nbdist.notebook.commands import NOTEBOOK

        shell, expression = InteractiveShell.instance(), ""
        name, *rest = line.split(maxsplit=1) or [""]
        if (found := NOTEBOOK.commands.get(name)) and found.expression:
            expression, options = split_expression("".join(rest), found.options)
            line = f"{name} {options}"
        name, *argv = split_line(shell.var_expand(line, depth=2)) or ["--help"]
        if name in ("help", "-h", "--help"):
            print(self.getdoc())
        elif "--help" in argv:
            print(NOTEBOOK.help(name))
        else:
            return NOTEBOOK.run(name, argv, shell.user_ns, routing.cell_assigns_magic(), expression)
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


@contextlib.contextmanager
def _suggesting_push() -> Iterator[None]:
    """After a NameError on the ranks, says so if the name exists in the notebook."""
    try:
        yield
    except RankError as error:
        namespace = InteractiveShell.instance().user_ns
        messages = (each.message for each in error.failures if each.name == "NameError")
        missing = (match[1] for match in map(_MISSING.match, messages) if match)
        for name in dict.fromkeys(name for name in missing if name in namespace):
            fix = f"To copy it: %nbdist push {name}"
            if isinstance(namespace[name], ModuleType):
                fix = f"Import it in a distributed cell too, or: %nbdist push {name}"
            error.report += f"\n\n{name} exists in the notebook, but not on the ranks. {fix}"
        raise


def _suggest_pull(result: Any) -> None:
    """After a NameError in the notebook, says so if the name exists on the ranks."""
    error, cluster = getattr(result, "error_in_exec", None), session.current()
    if not (cluster and isinstance(error, NameError) and (match := _MISSING.match(str(error)))):
        return
    name = match[1]
    with contextlib.suppress(Error):
        answers = cluster.connection.ask_ranks(bind(on_rank.shell.introspection.has, name))
        if having := [rank for rank, has in enumerate(answers) if has]:
            which = f" --rank {having[0]}" if len(having) < len(answers) else ""
            fix = f"To copy it: %nbdist pull {name}{which}"
            if name == "nbdist":
                fix = "To use it here: import nbdist"
            elif name in RANK_NAMES:
                fix = "To run a cell there, start it with %%distributed."
            print(f"{name} exists on {name_ranks(having)}, but not here. {fix}", file=sys.stderr)


_CELL_EVENTS: list[tuple[str, Any]] = [
    ("pre_run_cell", routing.enter_cell),
    ("post_run_cell", routing.leave_cell),
    ("post_run_cell", _suggest_pull),
]
