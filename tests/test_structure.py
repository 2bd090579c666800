"""What docs/architecture.md promises, where import-linter cannot see it."""

import ast
import re
import sys
from pathlib import Path

import nbdist

PACKAGE = Path(nbdist.__file__).parent
SOURCES = {
    str(file.relative_to(PACKAGE)): list(ast.walk(ast.parse(file.read_text())))
    for file in PACKAGE.rglob("*.py")
}
ADAPTERS = {"ipyparallel_adapter.py", "rank/c10d/torch_private.py", "rank/native/symbols.py"}
PYTHONS_OWN = {"_asdict", "_current_frames", "_exit", "_getframe", "_replace", "_run_exitfuncs"}


def is_private(name):
    return re.match("_[a-zA-Z]", name) is not None


def defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and (
            own := re.fullmatch(r"(?:self\.)?(\w+)", ast.unparse(node))
        ):
            yield own[1]


def attributes(nodes):
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|set|has)attr", ast.unparse(node.func)
        ):
            yield str(getattr(node.args[1], "value", ""))


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_only_the_adapters_use_private_names_of_other_packages():
    allowed = PYTHONS_OWN | {name for nodes in SOURCES.values() for name in defined(nodes)}
    found = {
        (file, name)
        for file, nodes in SOURCES.items()
        for name in attributes(nodes)
        if is_private(name) and name not in allowed and file not in ADAPTERS
    }
    assert found == set()


def test_no_import_can_fail_on_a_private_name():
    found = {
        (file, name)
        for file, nodes in SOURCES.items()
        for name in imported(nodes)
        if (any(map(is_private, name.split("."))) and name not in sys.stdlib_module_names)
        or (name.startswith("ipyparallel.") and file != "ipyparallel_adapter.py")
    }
    assert found == set()


def test_every_function_that_is_called_by_name_exists():
    named = {
        match.groups()
        for nodes in SOURCES.values()
        for node in nodes
        if isinstance(node, ast.Constant)
        and (match := re.fullmatch(r"nbdist\.([\w.]+):(\w+)", str(node.value)))
    }
    assert ("head.cell", "run") in named
    for module, function in named:
        assert function in set(defined(SOURCES[f"{module.replace('.', '/')}.py"])), module
