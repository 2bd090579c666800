"""What `%load_ext nbdist` adds to the shell, and `%unload_ext` takes away."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbdist.notebook import completion, hints, magics, routing

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_EVENTS: list[tuple[str, Any]] = [
    ("pre_run_cell", routing.enter_cell),
    ("post_run_cell", routing.leave_cell),
    ("post_run_cell", hints.suggest_pull),
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    shell.register_magic_function(magics.distributed, "line_cell")
    shell.register_magic_function(magics.local, "cell")
    shell.register_magic_function(magics.NbdistMagic(), "line")
    shell.input_transformers_cleanup.append(routing.Router(shell))
    for event, callback in _EVENTS:
        shell.events.register(event, callback)
    if kernel := getattr(shell, "kernel", None):
        completion.install(kernel)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """The cluster stays, so that %reload_ext costs no variables."""
    transformers = shell.input_transformers_cleanup
    transformers[:] = [each for each in transformers if not isinstance(each, routing.Router)]
    for event, callback in _EVENTS:
        shell.events.unregister(event, callback)
    routing.forget_cells()
    if kernel := getattr(shell, "kernel", None):
        completion.uninstall(kernel)
