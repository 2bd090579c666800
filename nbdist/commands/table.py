"""The table of all commands, as a notebook or a terminal sees it.

`cli` adds `demo`, and `notebook.commands` the commands that need the extension.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.commands import (  # noqa: F401  (each adds its commands)
    export,
    inspection,
    lifecycle,
    timings,
    variables,
)
from nbdist.commands.registry import COMMANDS, Command, Invocation, Where
from nbdist.errors import OptionError
from nbdist.options.parser import describe_options, read_arguments
from nbdist.options.values import suggest


@dataclass(frozen=True)
class CommandTable:
    program: str
    where: Where

    @property
    def commands(self) -> dict[str, Command]:
        """In the order of their names."""
        by_name = sorted(COMMANDS, key=lambda each: each.name)
        return {each.name: each for each in by_name if self.where in each.where}

    def find(self, name: str) -> Command:
        commands = self.commands
        if name not in commands:
            fix = suggest(name, commands) or f"The commands are {', '.join(commands)}."
            raise OptionError(f"{self.program} has no command {name!r}.\n{fix}")
        return commands[name]

    def run(
        self, name: str, argv: Sequence[str], namespace: dict[str, Any], assigned: bool = False
    ) -> Any:
        found = self.find(name)
        given, words = read_arguments(argv, found.options, found.words)
        return found.run(
            Invocation(given, words, self.where is Where.TERMINAL, namespace, assigned)
        )

    def summary(self) -> str:
        """A line for each command."""
        commands = self.commands.values()
        return "\n".join(f"  {each.name:<13}{each.help.splitlines()[0]}" for each in commands)

    def help(self, name: str) -> str:
        found = self.find(name)
        return f"{self.program} {name}: {found.help}\n\n{describe_options(found.options)}".rstrip()
