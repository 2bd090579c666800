"""Commands that are found by file name, and imported only when they are used."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from nbdist.errors import OptionError
from nbdist.options.parser import describe_options
from nbdist.options.values import suggest


class Subcommands:
    """The modules of a package. A module's docstring is its help, and OPTIONS are its options."""

    def __init__(self, package: str, program: str) -> None:
        self._package = package
        self._program = program

    def names(self) -> list[str]:
        folders = importlib.import_module(self._package).__path__
        return sorted(found.name for found in pkgutil.iter_modules(folders))

    def load(self, name: str) -> ModuleType:
        names = self.names()
        if name not in names:
            fix = suggest(name, names) or f"The commands are {', '.join(names)}."
            raise OptionError(f"{self._program} has no command {name!r}.\n{fix}")
        return importlib.import_module(f"{self._package}.{name}")

    def summary(self) -> str:
        """A line for each command."""
        firsts = {name: str(self.load(name).__doc__).splitlines()[0] for name in self.names()}
        return "\n".join(f"  {name:<13}{first}" for name, first in firsts.items())

    def help(self, name: str) -> str:
        module = self.load(name)
        options = describe_options(getattr(module, "OPTIONS", ()))
        text = f"{self._program} {name}: {str(module.__doc__).strip()}"
        return f"{text}\n\n{options}" if options else text
