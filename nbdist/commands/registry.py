"""The decorator that registers a command, and the table that finds, runs and describes them."""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbdist.errors import OptionError
from nbdist.options.expression import read_expression
from nbdist.options.parser import Option, describe_options, read_arguments
from nbdist.options.values import suggest

if TYPE_CHECKING:
    from nbdist.cluster.cluster import Cluster

MANY = sys.maxsize  # words


class Where(enum.Flag):
    NOTEBOOK = enum.auto()
    TERMINAL = enum.auto()
    BOTH = NOTEBOOK | TERMINAL


@dataclass(frozen=True)
class Invocation:
    """One use of a command, with its arguments checked."""

    given: dict[str, Any]  # the options, by name
    words: list[str]
    in_terminal: bool
    namespace: dict[str, Any]  # the notebook's variables
    assigned: bool  # as in `x = %nbdist …`

    @property
    def cluster(self) -> Cluster:
        """The notebook's cluster, for a command that cannot do without one."""
        from nbdist.cluster import session

        return session.require()

    @property
    def current(self) -> Cluster | None:
        """The notebook's cluster, if there is one."""
        if self.in_terminal:
            return None
        from nbdist.cluster import session

        return session.current()

    def show(self, value: object) -> None:
        """As text in a terminal, and in its richest form in a notebook."""
        if self.in_terminal:
            print(value)
        else:
            from IPython.display import display

            display(value)


# Gives the magic's value in a notebook. In a terminal it gives the exit status, or None for 0.
CommandFunction = Callable[[Invocation], Any]


@dataclass(frozen=True)
class Command:
    name: str
    run: CommandFunction
    help: str
    options: Sequence[Option]
    words: int
    where: Where
    export_ignores: bool
    expression: bool


COMMANDS: list[Command] = []


def command(
    name: str,
    options: Sequence[Option] = (),
    *,
    words: int = 0,
    where: Where = Where.NOTEBOOK,
    help: str = "",
    export_ignores: bool = False,
    expression: bool = False,
) -> Callable[[CommandFunction], CommandFunction]:
    """Add a function to the table. If its help or options differ by place, do so once for each.

    `words` is the most arguments that it takes besides options. `help` defaults to the docstring.
    `export_ignores` says that a script loses nothing without it, so export leaves no note.
    With `expression`, its one word is a Python expression, as it was typed.
    """

    def add(run: CommandFunction) -> CommandFunction:
        text = help or inspect.getdoc(run) or name
        COMMANDS.append(Command(name, run, text, options, words, where, export_ignores, expression))
        return run

    return add


@dataclass(frozen=True)
class CommandTable:
    """The commands of a notebook or of a terminal. Its maker imports their modules."""

    program: str
    where: Where

    @property
    def commands(self) -> dict[str, Command]:
        by_name = sorted(COMMANDS, key=lambda each: each.name)
        return {each.name: each for each in by_name if self.where in each.where}

    def find(self, name: str) -> Command:
        commands = self.commands
        if name not in commands:
            fix = suggest(name, commands) or f"The commands are {', '.join(commands)}."
            raise OptionError(f"{self.program} has no command {name!r}.\n{fix}")
        return commands[name]

    def run(
        self,
        name: str,
        argv: Sequence[str],
        namespace: dict[str, Any],
        assigned: bool = False,
        expression: str = "",
    ) -> Any:
        found = self.find(name)
        given, words = read_arguments(argv, found.options, found.words)
        if found.expression:
            words = [read_expression(expression, name)]
        in_terminal = self.where is Where.TERMINAL
        return found.run(Invocation(given, words, in_terminal, namespace, assigned))

    def summary(self) -> str:
        commands = self.commands.values()
        return "\n".join(f"  {each.name:<13}{each.help.splitlines()[0]}" for each in commands)

    def help(self, name: str) -> str:
        found = self.find(name)
        return f"{self.program} {name}: {found.help}\n\n{describe_options(found.options)}".rstrip()
