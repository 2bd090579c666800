"""Goes through a notebook as Run All would, and gathers what its ranks would be given to do."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import OptionError
from nbdist.export.cells import Cell, Magic, magic_of, parse, spell
from nbdist.export.literals import UNKNOWN, Literals
from nbdist.options.auto_mode import auto_sends
from nbdist.options.cell import CELL_OPTIONS
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import Option, flag_of, read_arguments, split_line

_WRAPPERS = ("%%local", "%%time", "%%capture")  # whose body the kernel runs once, as a cell
_REACHES_THE_RANKS = {
    r"\bnbdist\.(start|current|attach)\(|from nbdist import": "What it does with nbdist's Python "
    "interface is left out. Only the magics are followed.",
    r"os\.environ\[[^]]*\] =|os\.environ\.(update|setdefault)|'(set_)?env', ": "Ranks would "
    "inherit the variables that it sets. Give them with --env.",
    r"os\.chdir\(|'cd', |sys\.path\.": "Ranks would take over its working folder or sys.path. "
    "Change those in a distributed cell.",
}


@dataclass
class Step:
    """What one cell adds to the script."""

    cell: int
    heading: str = ""
    code: str = ""  # as it was typed
    ranks: tuple[int, ...] | None = None
    pushed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what is not carried over


class Program:
    def __init__(self, cells: Iterable[Cell], ignored_commands: Collection[str]) -> None:
        self.steps: list[Step] = []
        self.starts: list[dict[str, Any]] = []  # the last cluster's flags, then each restart's
        self.flag_cells: dict[str, int] = {}
        self.kernel_cells: list[int] = []
        self._ignored_commands = {"help", *ignored_commands}
        self._literals = Literals()
        self._auto = self._running = False
        for cell in cells:
            self._step = Step(cell.number)
            try:
                self._take(cell)
            except OptionError as error:
                raise OptionError(f"Cell {cell.number}: {error}") from None
            self.steps.append(self._step)

    def _take(self, cell: Cell) -> None:
        if cell.kind == "markdown":
            heading = re.match(r"\s*#+ (.+)", cell.source)
            self._step.heading = heading[1] if heading else ""
        elif cell.kind == "code" and self._auto and auto_sends(cell.source):
            self._start({})
            self._step.code = cell.source
        elif cell.kind == "code":
            try:
                self._take_kernel_code(cell.source)
            except OptionError:
                raise
            except (RecursionError, ValueError):  # ValueError: a number too long to write out
                self._literals.forget_all()
                self._note("The cell is too large or too deeply nested to follow, and is left out.")
        if cell.excusing_tag and self._step.code:
            self._step.code = ""
            self._note(f"The cell has the tag {cell.excusing_tag}, and is left out.")

    def _take_kernel_code(self, source: str) -> None:
        try:
            _, tree = parse(source)
        except SyntaxError as error:
            self._note(f"The cell cannot be read ({error.msg}), and is left out.")
            return
        for statement in tree.body:
            magic = magic_of(statement)
            if magic and magic.name in _WRAPPERS:
                self._take_kernel_code(magic.body)
            elif magic and magic.name == "%%distributed":
                self._take_distributed(magic)
            elif magic and magic.name == "%nbdist":
                self._take_command(magic)
                self._literals.follow(statement)
            elif not (magic and magic.name.endswith("load_ext") and magic.line == "nbdist"):
                self._take_kernel_statement(statement)

    def _take_kernel_statement(self, statement: ast.stmt) -> None:
        self._literals.follow(statement)
        if self._step.cell not in self.kernel_cells:
            self.kernel_cells.append(self._step.cell)
        text = ast.unparse(statement)
        for pattern, note in _REACHES_THE_RANKS.items():
            if re.search(pattern, text):
                self._note(note)
        for magic in filter(None, map(magic_of, ast.walk(statement))):
            if magic.name.lstrip("%") in ("nbdist", "distributed") or "%%distributed" in magic.body:
                self._note(f"{spell(magic)} is inside the kernel's own code, and is left out.")

    def _take_distributed(self, magic: Magic) -> None:
        given, unknown = self._read(self._split(magic.line), (*CELL_OPTIONS, *CLUSTER_OPTIONS))
        own = {each.name: given.pop(each.name) for each in CELL_OPTIONS if each.name in given}
        self._start(given)
        if given.get("dry_run") or "--ranks" in unknown:
            cause = "With --dry-run" if given.get("dry_run") else "Without its --ranks"
            self._note(f"{cause}, the cell is left out.")
            return
        self._step.code, self._step.ranks = magic.body, own.pop("ranks", None)
        for name in own:
            self._note(f"{flag_of(name)} has no counterpart in a script, and is left out.")

    def _take_command(self, magic: Magic) -> None:
        name, *argv = self._split(magic.line) or ["help"]
        if "--help" in argv or name in self._ignored_commands:
            self._running &= name != "stop"
        elif name == "auto":
            self._auto = argv[0] == "on" if argv else self._auto
        elif name in ("start", "restart"):
            self._start(self._read(argv, CLUSTER_OPTIONS)[0], anew=name == "restart")
        elif name == "push":
            for each in argv:
                self._push(each)
        else:
            self._note(f"{spell(magic)} needs the notebook, and is left out.")

    def _push(self, name: str) -> None:
        if (source := self._literals.source_of(name)) is not None:
            self._step.pushed[name] = source
        else:
            self._note(
                f"{name.replace(UNKNOWN, 'A variable')} is pushed, but its value is not a literal "
                "that stays as it was written. Set it in the script, or in a distributed cell."
            )

    def _start(self, given: Mapping[str, Any], anew: bool = False) -> None:
        if given.get("dry_run"):
            return
        if (anew or not self._running) and any(step.code for step in self.steps):
            self._note(
                "The notebook gets new, empty ranks here. The script goes on with the same ones, "
                "and has the last cluster's options throughout."
            )
        if not self._running:
            self.starts = []
        if anew or not self.starts:
            self.starts.append({})
        for name, value in given.items():
            if name not in self.starts[-1]:
                self.starts[-1][name], self.flag_cells[name] = value, self._step.cell
            elif self.starts[-1][name] != value:
                self._note(f"{flag_of(name)} differs from the running cluster's, and is left out.")
        self._running = True

    def _split(self, line: str) -> list[str]:
        return split_line(self._literals.expand(line))

    def _read(self, argv: list[str], options: Sequence[Option]) -> tuple[dict[str, Any], list[str]]:
        """The options whose values are known, and the flags of the others."""
        known: list[str] = []
        unknown = []
        for argument in argv:
            if UNKNOWN not in argument:
                known.append(argument)
                continue
            follows_flag = known and re.fullmatch(r"--[\w-]+", known[-1]) and argument[0] != "-"
            unknown.append(known.pop() if follows_flag else argument.partition("=")[0])
            flag = unknown[-1].replace(UNKNOWN, "An option")
            self._note(f"{flag} is left out: only a run of the notebook could tell its value.")
        return read_arguments(known, options)[0], unknown

    def _note(self, text: str) -> None:
        if text not in self._step.notes:
            self._step.notes.append(text)
