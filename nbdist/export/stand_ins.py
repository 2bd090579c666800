"""What a script defines in place of what a rank has."""

import ast
import re
import sys

# From Python 3.14 on, workers are started by forkserver unless the code says otherwise.
_SPAWNS = r"\b(spawn|forkserver)\b" + ("|num_workers" if sys.version_info >= (3, 14) else "")
# Logging alone is no reason to install nbdist where the job runs.
_LOG_WITHOUT_NBDIST = '''def _stand_in_for_nbdist():
    """Its log prints a line every 10 s, and only then waits for the GPU."""
    import sys
    import types
    from time import monotonic

    from torch import Tensor, compiler

    label, steps, latest, due = f"[rank {rank}]", {}, {}, 0.0

    def print_latest():
        while latest:
            name = next(iter(latest))
            line = f"{label} step {steps[name]}: {name} {float(latest.pop(name)):.5g}\\n"
            print(line, end="", flush=True)

    @compiler.disable
    def log(values=(), /, **named):
        nonlocal due
        named = {**dict(values or ()), **named}
        step = named.pop("step", None)
        for name, value in named.items():
            if hasattr(value, "placements"):
                name += " (partial)" * any(each.is_partial() for each in value.placements)
                if not (value := value.to_local()).numel():
                    continue
            steps[name] = steps.get(name, -1) + 1 if step is None else step
            latest[name] = value.detach().clone() if isinstance(value, Tensor) else value
        if monotonic() >= due:
            due = monotonic() + 10
            print_latest()

    atexit.register(print_latest)
    sys.modules["nbdist"] = module = types.ModuleType("nbdist")
    module.log = log


try:
    import nbdist
except ImportError:
    _stand_in_for_nbdist()'''


def stand_ins(code: str) -> list[str]:
    """For what a cell has without asking."""
    found = []
    if re.search(r"(?<![\w.])display\(", code):
        found.append("display = print")
    if re.search(_SPAWNS, code):
        found.append(
            "# Or each spawned worker would run this whole script again.\n"
            "from nbdist.rank.children import spare_the_script\n\nspare_the_script()"
        )
    elif taken_from_nbdist(code) == {"log"}:
        found.append(_LOG_WITHOUT_NBDIST)
    if any(getattr(node, "id", "") == "nbdist" for node in ast.walk(ast.parse(code))):
        found.append("import nbdist")
    return found


def taken_from_nbdist(code: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(ast.Name("nbdist"), name):
                names.add(name)
            case ast.ImportFrom("nbdist", aliases):
                names.update(each.name for each in aliases)
    return names
