"""What docs/architecture.md promises, where import-linter cannot see it."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import nbdist
from nbdist.head.state import HeadState

PACKAGE = Path(nbdist.__file__).parent
SOURCES = {
    str(file.relative_to(PACKAGE)): list(ast.walk(ast.parse(file.read_text())))
    for file in PACKAGE.rglob("*.py")
}
ADAPTERS = {"ipyparallel_adapter.py", "rank/c10d/torch_private.py", "rank/native/symbols.py"}
ADAPTERS |= {"rank/image/transformers_private.py"}
PYTHONS_OWN = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_getframe",
    "_make",
    "_replace",
    "_run_exitfuncs",
}
PYTHONS_OWN |= {"_current_exceptions"}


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


def found_in(folder, is_wanted):
    return {
        f"{file}: {ast.unparse(node)}"
        for file, nodes in SOURCES.items()
        for node in nodes
        if file.startswith(folder) and is_wanted(node)
    }


def test_no_call_to_another_process_is_a_string():
    def names_a_function(node):
        return isinstance(node, ast.Constant) and re.match(r"nbdist\.[\w.]+:", str(node.value))

    assert found_in("", names_a_function) == {"node/api.py: 'nbdist.node.agent:Agent'"}


def test_no_module_imports_the_public_names():
    """That would be a cycle which import-linter does not see."""
    public = {"nbdist", *(f"nbdist.{name}" for name in nbdist.__all__)}
    assert [file for file, nodes in SOURCES.items() if public & set(imported(nodes))] == []


def test_the_head_keeps_no_state_in_its_modules():
    assert found_in(("head/", "launch/"), lambda node: isinstance(node, ast.Global)) == set()
    variables = {
        f"{file}: {name}"
        for file, (module, *_) in SOURCES.items()
        for statement in module.body
        if file.startswith(("head/", "launch/"))
        and isinstance(statement, ast.Assign | ast.AnnAssign)
        for name in defined(ast.walk(statement))
        if name.islower() and not name.startswith("__")
    }
    assert variables == {"head/state.py: log"}


def test_nothing_branches_on_the_name_of_a_launcher():
    def compares_it(node):
        text = ast.unparse(node) if isinstance(node, ast.Compare) else ""
        return re.search(
            r"(launcher|name|current)\w* (==|!=|in|not in) .*'(local|slurm|ssh|external)'", text
        )

    assert found_in(("head/", "node/", "cluster/", "launch/"), compares_it) == {
        "launch/choice.py: named == 'local'",  # the user's option
        "launch/join_file.py: config.launcher != 'external'",  # a stored field is checked
    }


def test_a_class_name_has_one_meaning_and_is_none_of_torchs():
    names = Counter(
        node.name.lstrip("_")
        for nodes in SOURCES.values()
        for node in nodes
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
    parts = (
        "",
        ".cuda",
        ".nn",
        ".optim",
        ".distributed",
        ".distributed.tensor",
        ".distributed.fsdp",
    )
    script = (
        f"import importlib\nfor p in {parts}: print(*dir(importlib.import_module('torch' + p)))"
    )
    of_torch = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "ProcessGroup" in of_torch.split()
    assert set(names) & set(of_torch.split()) == set()


def test_few_files_lie_at_the_top_and_the_tests_mirror_the_folders():
    assert len(list(PACKAGE.glob("*.py"))) <= 12
    tests = Path(__file__).parent
    folders = {file.parent.relative_to(tests) for file in tests.rglob("test_*.py")}
    assert {str(each) for each in folders if not (PACKAGE / each).is_dir()} == {"released"}


def test_the_architecture_page_names_every_folder_and_state_and_only_files_that_exist():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page))
    assert {
        each
        for each in named
        if not (PACKAGE / each).exists() and not (PACKAGE.parent / each).exists()
    } == set()
    assert {f"{file.partition('/')[0]}/" for file in SOURCES if "/" in file} <= named
    assert [state for state in HeadState if f"`{state.name}`" not in page] == []
