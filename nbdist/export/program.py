"""Goes through a notebook as Run All would, and gathers what its ranks would be given to do."""

import ast
import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from IPython.utils.text import DollarFormatter

from nbdist.errors import OptionError
from nbdist.export.cells import Cell, Magic, magic_of, parse, spell
from nbdist.options.cell import CELL_OPTIONS, auto_sends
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
# What it means for the script that a command or a cell's option is left out.
_WITHOUT = {
    "save": "The script saves nothing there. Use torch.distributed.checkpoint in a cell.",
    "load": "The script lacks those variables, so its results may differ. "
    "torch.distributed.checkpoint reads the tensors, from the save's folder tensors/.",
    "rollback": "The script goes on with the variables as they are, so its results may differ.",
    "atomic": "If the cell fails, the script ends.",
    "check_nan": "The script goes on past a NaN or an infinity.",
    "profile": "Use torch.profiler in the cell.",
    "diff": "The script goes on whether or not the ranks agree.",
}
_TAKE_PYTHON = ("show", "diff", "peek")  # their lines are not a shell's words

UNKNOWN = "\ue000"  # stands for a value that only a run could tell

_PLAIN = (ast.Constant, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.Load)
_MUTABLE = (ast.List, ast.Dict, ast.Set)
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SETS_ANY_NAME = re.compile(r"import \*|\b(exec|globals|vars|locals)\(|'(run|store|reset\w*)', ")
_MOST_NODES = 100_000  # of one value, whose parts may be other values many times over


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
            cost = f" {_WITHOUT[name]}" if name in _WITHOUT else ""
            self._note(f"{flag_of(name)} has no counterpart in a script, and is left out.{cost}")

    def _take_command(self, magic: Magic) -> None:
        name, *argv = magic.line.split() or ["help"]
        if name not in _TAKE_PYTHON:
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
            cost = f" {_WITHOUT[name]}" if name in _WITHOUT else ""
            self._note(f"{spell(magic)} needs the notebook, and is left out.{cost}")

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


class Literals:
    """The kernel's variables, as far as its statements tell. In doubt unknown, never stale."""

    def __init__(self) -> None:
        self._known: dict[str, ast.expr] = {}
        self._mentioned: set[str] = set()
        self._in_functions: set[str] = set()  # any later call may change these in place
        self._global: set[str] = set()  # or set these anew

    def source_of(self, name: str) -> str | None:
        value = self._value_of(name)
        return ast.unparse(value) if value else None

    def follow(self, statement: ast.stmt) -> None:
        assigned = {
            name: literal
            for name, value in _assignments(statement)
            if (literal := self._as_literal(value))
        }
        self._forget_what_changes(statement)
        self._known.update(assigned)

    def forget_all(self) -> None:
        self._known.clear()

    def expand(self, line: str) -> str:
        """A magic's line with `$name` and `{name}` filled in, or UNKNOWN in their place."""
        try:
            parts = list(DollarFormatter().parse(line))
        except ValueError:
            return line
        roots = (re.match(r"\W*(\w*)", field) for _, field, _, _ in parts if field is not None)
        if not all(root and root[1] in self._mentioned for root in roots):
            return line  # as IPython leaves $HOME
        return "".join(
            text + ("" if field is None else self._text_of(field, spec, conversion))
            for text, field, spec, conversion in parts
        )

    def _text_of(self, name: str, spec: str | None, conversion: str | None) -> str:
        value = self._value_of(name)
        try:
            return (
                format(ast.literal_eval(value)) if value and not (spec or conversion) else UNKNOWN
            )
        except (ValueError, TypeError, OverflowError):
            return UNKNOWN

    def _value_of(self, name: str) -> ast.expr | None:
        value = self._known.get(name)
        if value is None or name in self._global:
            return None
        return None if name in self._in_functions and _is_mutable(value) else value

    def _as_literal(self, value: ast.expr) -> ast.expr | None:
        """The value in terms of constants alone, or None."""
        value_of = self._value_of

        class Filling(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                known = value_of(node.id)
                return node if known is None or _is_mutable(known) else known

            def visit_Call(self, node: ast.Call) -> ast.expr:
                if ast.unparse(node.func) != "dict" or node.args:
                    return node
                keys = [ast.Constant(each.arg) if each.arg else None for each in node.keywords]
                return ast.Dict([*keys], [self.visit(each.value) for each in node.keywords])

        filled: ast.expr = Filling().visit(copy.deepcopy(value))
        for count, node in enumerate(ast.walk(filled)):
            if count > _MOST_NODES or not isinstance(node, _PLAIN + _MUTABLE):
                return None
        return filled

    def _forget_what_changes(self, statement: ast.stmt) -> None:
        if _SETS_ANY_NAME.search(ast.unparse(statement)):
            self.forget_all()
        only_shown = _only_shows(statement)
        for node in ast.walk(statement):
            if isinstance(node, _DEFERRED):
                self._in_functions |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
            if isinstance(node, ast.Global):
                self._global.update(node.names)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                if not only_shown and node.id in self._known and _is_mutable(self._known[node.id]):
                    del self._known[node.id]
            else:
                for name in _names_set_by(node):
                    self._mentioned.add(name)
                    self._known.pop(name, None)


def _assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            names = [each.id for each in targets if isinstance(each, ast.Name)]
            return list(zip(names, values, strict=True)) if len(names) == len(values) else []
    return []


def _names_set_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.Call) and (magic := magic_of(node)):
        sets_none = magic.name == "!" or (magic.name == "%nbdist" and "pull" not in magic.line)
        return [] if sets_none else re.findall(r"\w+", f"{magic.line} {magic.body}")
    name = getattr(node, "name", None)  # of a function, a class, an except or a match
    return [name] if isinstance(name, str) else []


def _only_shows(statement: ast.stmt) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    harmless = all(ast.unparse(each) in ("print", "display", "len") for each in calls)
    binds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement))
    return isinstance(statement, ast.Expr) and harmless and not binds


def _is_mutable(value: ast.expr) -> bool:
    return any(isinstance(node, _MUTABLE) for node in ast.walk(value))
