"""Which of the kernel's variables are known from the notebook's text alone."""

from __future__ import annotations

import ast
import copy
import re

from IPython.utils.text import DollarFormatter

from nbdist.export.cells import magic_of

UNKNOWN = "\ue000"  # stands for a value that only a run could tell

_PLAIN = (ast.Constant, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.Load)
_MUTABLE = (ast.List, ast.Dict, ast.Set)
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SETS_ANY_NAME = re.compile(r"import \*|\b(exec|globals|vars|locals)\(|'(run|store|reset\w*)', ")
_MOST_NODES = 100_000  # of one value, whose parts may be other values many times over


class Literals:
    """Follows the kernel's statements in order. In doubt a name is unknown, never stale."""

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
