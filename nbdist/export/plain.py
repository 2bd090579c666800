"""A distributed cell's code as plain Python."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable

from nbdist.export.cells import Magic, magic_of, parse, spell

Note = Callable[[str], None]

_GROUP_CALLS = ("init_process_group", "destroy_process_group")
_ONLY_MEASURING = ("%%time", "%%prun", "%%capture")


def translate(source: str, has_group: bool, note: Note) -> str:
    """The code, with `note` told of all that is left out of it. Raises SyntaxError.

    Imports from __future__ come first, each on a line of its own.
    """
    python, tree = parse(source)
    if tree.body and (magic := magic_of(tree.body[0])) and magic.name.startswith("%%"):
        if magic.name not in _ONLY_MEASURING:
            note(f"{magic.name} needs IPython, so the cell is left out.")
            return commented(source)
        note(f"{magic.name} is left out, and the code below it is kept.")
        return translate(magic.body, has_group, note)

    edits = [
        (node, new)
        for node in _statements(tree)
        if (new := _replacement(node, has_group, note)) is not None
    ]
    futures = [n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    edits += [(node, "pass") for node in (*futures, *_idle_globals(tree))]
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr) and last not in dict(edits) and _is_shown(last, python):
        if isinstance(last.value, ast.Call):  # which may well give None
            edits.append((last, f"sys.displayhook({ast.get_source_segment(python, last)})"))
        else:
            edits.append((last, f"print({ast.unparse(last.value)})"))
    python = "\n".join([*map(ast.unparse, futures), _edited(python, edits)]).strip("\n")
    if re.search(r"\bget_ipython\(|^\s*(from|import) (IPython|ipywidgets)\b", python, re.M):
        note("The code uses IPython itself, which a batch job may lack.")
    check(python)
    return python


def check(python: str) -> None:
    """Raises SyntaxError, also for what only a cell may have, such as a top-level await."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(python, "<cell>", "exec", dont_inherit=True)


def _statements(tree: ast.AST) -> Iterable[ast.stmt]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.stmt))


def _idle_globals(node: ast.AST) -> Iterable[ast.stmt]:
    """Outside a function `global` means nothing, and is an error after an earlier cell's use."""
    if isinstance(node, ast.Global):
        yield node
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _idle_globals(child)


def _replacement(statement: ast.stmt, has_group: bool, note: Note) -> str | None:
    if magic := magic_of(statement):
        if (new := _for_magic(magic, statement)) is None:
            note(f"{spell(magic)} needs IPython, and is left out.")
        return new or "pass"
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords)):
            ends_another = name == "destroy_process_group" and (arguments or keywords)
            if has_group and name in _GROUP_CALLS and not ends_another:
                note(f"{name} is left out: as on the ranks, the group is there from start to end.")
                return "pass"
    return None


def _for_magic(magic: Magic, statement: ast.stmt) -> str | None:
    assigned = statement.targets if isinstance(statement, ast.Assign) else []
    if magic.name == "%time":
        code = " = ".join([*map(ast.unparse, assigned), magic.line])
        python, tree = parse(code)
        return code if python.strip() == code and not any(_idle_globals(tree)) else None
    if assigned or re.search(r"[${]", magic.line):  # $name and {expr} are IPython's to fill in
        return None
    if magic.name == "!":
        return f"subprocess.run({magic.line!r}, shell=True)"
    if magic.name == "%env" and (found := re.fullmatch(r"(\w+)[= ]\s*(.*)", magic.line)):
        return f"os.environ[{found[1]!r}] = {found[2]!r}"
    if magic.name == "%cd" and re.fullmatch(r"[\w./][\w./-]*", magic.line):
        return f"os.chdir({magic.line!r})"
    return None


def _is_shown(last: ast.Expr, python: str) -> bool:
    """Whether a notebook might show the value of a cell's last expression."""
    line = python.split("\n")[(last.end_lineno or 1) - 1].encode()
    silenced = line[last.end_col_offset :].lstrip().startswith(b";")
    prints = isinstance(last.value, ast.Call) and ast.unparse(last.value.func) in (
        "print",
        "display",
    )
    return not (silenced or prints or isinstance(last.value, ast.Constant))


def _edited(python: str, edits: Iterable[tuple[ast.stmt, str]]) -> str:
    lines = python.encode().split(b"\n")  # a tree's columns count bytes
    for node, new in sorted(edits, key=lambda edit: (-edit[0].lineno, -edit[0].col_offset)):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        line = lines[first][: node.col_offset] + new.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [] if line == b"pass" else [line]
    return b"\n".join(lines).decode()


def commented(text: str) -> str:
    printable = ("".join(filter(str.isprintable, line)) for line in text.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in printable)


def indented(python: str) -> str:
    """One level deeper, except inside strings."""
    inside: set[int] = set()
    opened = []
    for token in tokenize.generate_tokens(io.StringIO(python).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):  # an f-string has parts from Python 3.12 on
            opened.append(token.start[0])
        elif kind == "STRING" or kind.endswith("STRING_END"):
            first = token.start[0] if kind == "STRING" else opened.pop()
            inside.update(range(first + 1, token.end[0] + 1))
    return "\n".join(
        line if number in inside or not line else f"    {line}"
        for number, line in enumerate(python.split("\n"), 1)
    )
