"""The text of the script for torchrun, with the distributed cells' code as plain Python."""

import ast
import io
import re
import shlex
import textwrap
import tokenize
import warnings
from collections.abc import Callable, Iterable, Sequence

from nbdist.export.cells import Magic, magic_of, parse, spell
from nbdist.export.program import Step
from nbdist.export.stand_ins import stand_ins, taken_from_nbdist
from nbdist.options.cluster import ClusterOptions
from nbdist.system.nccl_settings import HOST_ID, POSING, SOCKETS_ONLY

CARRIED = (
    "nproc",
    "backend",
    "device",
    "gpus",
    "share_gpus",
    "threads",
    "env",
    "preload",
    "preset",
)

_FUTURE = re.compile(r"\A(from __future__ import .*\n*)+")
_GROUP_CALLS = ("init_process_group", "destroy_process_group")
_ONLY_MEASURING = ("%%time", "%%prun", "%%capture")
# A group's threads outlive destroy_process_group while a model, a mesh or torch itself holds it,
# and torch has no call that waits for them. Registered before torch's handlers, this runs last.
_PAUSE_AT_EXIT = (
    "# gloo's threads can abort the process if Python ends while they free their last tensors.\n"
    "atexit.register(time.sleep, 0.5)"
)

Note = Callable[[str], None]


def script_text(
    steps: Sequence[Step], options: ClusterOptions, name: str, imports_from_folder: bool
) -> str:
    """Adds to the steps' notes what their code loses."""
    has_group = options.backend != "none"
    codes = [_plain_code(step, has_group) for step in steps]
    everything = "\n".join(codes)
    body = _body(steps, [_FUTURE.sub("", code) for code in codes], has_group)
    futures = (line for code in codes for m in _FUTURE.finditer(code) for line in m[0].split("\n"))
    ranks = options.nproc or len(options.gpus or ()) or (2 if options.device == "cpu" else "auto")
    sections = [
        commented(f"torchrun --standalone --nproc-per-node {ranks} {shlex.quote(name)}"),
        "\n".join(dict.fromkeys(filter(None, futures))),
        *_imports(options, everything, imports_from_folder),
        _identity(options),
        _group(options),
        *stand_ins(everything),
        *body,
        # Not `dist`, which a cell may have taken for a distance.
        "\nif torch.distributed.is_initialized():\n    torch.distributed.destroy_process_group()",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _plain_code(step: Step, has_group: bool) -> str:
    try:
        code = _translate(step.code, has_group, step.notes.append)
        if step.ranks and ast.parse(bare := _FUTURE.sub("", code)).body:
            _check_syntax(f"if rank:\n{_indented(bare)}")  # not all code can move into a block
    except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "too large or too deeply nested"
        step.notes.append(f"The cell is not valid in a script ({cause}), and is left out.")
        return commented(step.code)
    if re.search(r"\.end_training\(", code) and has_group:
        step.notes.append("In a script, end_training() ends the process group for good.")
    if "compare" in taken_from_nbdist(code):
        step.notes.append(
            "nbdist.compare is kept, so the script needs nbdist. Its result is seen only if it is "
            "printed, or is the cell's last value."
        )
    if re.search(r"(?<![\w.])(sys\.)?exit\(", code):
        step.notes.append("On the ranks exit() ends only the cell, and here it ends the script.")
    return code


def _body(steps: Sequence[Step], codes: Sequence[str], has_group: bool) -> list[str]:
    trees = [ast.parse(code) for code in codes]
    rebinds_rank = any("rank" in step.pushed for step in steps) or any(
        isinstance(node, ast.Name) and node.id == "rank" and not isinstance(node.ctx, ast.Load)
        for tree in trees
        for node in ast.walk(tree)
    )
    rank = 'int(os.environ["RANK"])' if rebinds_rank else "rank"
    barrier = "torch.distributed.barrier()"
    if not has_group or any(".end_training(" in code for code in codes):
        barrier = f"if torch.distributed.is_initialized():\n    {barrier}"
    sections, heading, follows_code = [], "", False
    for step, code, tree in zip(steps, codes, trees, strict=True):
        heading = step.heading or heading
        if not (code or step.pushed or step.notes):
            continue
        lines = [commented(f"%% Cell {step.cell}{f': {heading}' if heading else ''}")]
        for note in step.notes:
            lines.append(commented(textwrap.fill(f"Not carried over: {note}", 96)))
        lines += [f"{name} = {value}" for name, value in step.pushed.items()]
        if tree.body and follows_code:  # no rank begins a cell before all have ended the last
            lines.append(barrier)
        if tree.body and step.ranks:
            chosen = f"== {step.ranks[0]}" if len(step.ranks) == 1 else f"in {step.ranks}"
            code = f"if {rank} {chosen}:\n{_indented(code)}"
        sections.append("\n" + "\n".join(filter(None, [*lines, code])))
        heading, follows_code = "", follows_code or bool(tree.body)
    return sections


def _imports(options: ClusterOptions, code: str, from_folder: bool) -> list[str]:
    needs_sys = from_folder or "sys.displayhook(" in code
    needs_subprocess = "subprocess.run(" in code
    standard = ["atexit", "os", *["subprocess"] * needs_subprocess, *["sys"] * needs_sys, "time"]
    early = [f"os.environ[{name!r}] = {value!r}" for name, value in options.env.items()]
    if from_folder:
        early.append("sys.path.insert(0, os.getcwd())  # as in the notebook")
    modules = ["torch", "torch.distributed as dist", *options.preload]
    return [
        "\n".join(f"import {name}" for name in standard),
        _PAUSE_AT_EXIT,
        "\n".join(early),
        "\n".join(f"import {name}" for name in modules),
    ]


def _identity(options: ClusterOptions) -> str:
    lines = [f'{n} = int(os.environ["{n.upper()}"])' for n in ("rank", "local_rank", "world_size")]
    gpus = len(options.gpus) if options.gpus else "torch.cuda.device_count()"
    place = f"local_rank % {gpus}" if options.share_gpus else "local_rank"
    index = f"{list(options.gpus)}[{place}]" if options.gpus else place
    gpu, cpu = f'torch.device("cuda", {index})', 'torch.device("cpu")'
    if options.device == "cpu":
        lines.append(f"device = {cpu}")
    elif options.device == "cuda" or options.gpus:
        lines += [f"device = {gpu}", "torch.cuda.set_device(device)"]
    else:
        lines.append(f"device = {gpu} if torch.cuda.is_available() else {cpu}")
        lines.append('if device.type == "cuda":\n    torch.cuda.set_device(device)')
    if options.share_gpus and options.device != "cpu":
        lines += [
            f'if device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) > {gpus}:',
            "    # NCCL refuses two ranks on one GPU, unless each poses as a host of its own.",
            f'    os.environ["{HOST_ID}"] = f"rank-{{rank}}"',
            *(f'    os.environ["{k}"] = "{v}"' for k, v in (POSING | SOCKETS_ONLY).items()),
        ]
    if options.threads:
        lines.append(f"torch.set_num_threads({options.threads})")
    return "\n".join(lines)


def _group(options: ClusterOptions) -> str:
    backend = "gloo" if (options.backend, options.device) == ("auto", "cpu") else options.backend
    if backend == "none":
        return ""
    if backend != "auto":
        return f'dist.init_process_group("{backend}"{", device_id=device" * ("nccl" in backend)})'
    return (
        'if device.type == "cuda":\n'
        '    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)\n'
        'else:\n    dist.init_process_group("gloo")'
    )


def _translate(source: str, has_group: bool, note: Note) -> str:
    """The code, with `note` told of all that is left out of it. Raises SyntaxError.

    Imports from __future__ come first, each on a line of its own.
    """
    python, tree = parse(source)
    if tree.body and (magic := magic_of(tree.body[0])) and magic.name.startswith("%%"):
        if magic.name not in _ONLY_MEASURING:
            note(f"{magic.name} needs IPython, so the cell is left out.")
            return commented(source)
        note(f"{magic.name} is left out, and the code below it is kept.")
        return _translate(magic.body, has_group, note)

    edits = [
        (node, new)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and (new := _replacement(node, has_group, note)) is not None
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
    _check_syntax(python)
    return python


def _check_syntax(python: str) -> None:
    """Raises SyntaxError, also for what only a cell may have, such as a top-level await."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(python, "<cell>", "exec", dont_inherit=True)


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
    called = ast.unparse(last.value.func) if isinstance(last.value, ast.Call) else ""
    return not (silenced or called in ("print", "display") or isinstance(last.value, ast.Constant))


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


def _indented(python: str) -> str:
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
