"""Describes nbdist's public interface as JSON data, from the outside."""

import dataclasses
import functools
import inspect
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbdist

TRACED_CELL = """\
dist.all_reduce(torch.ones(1000))
if rank == 0:
    dist.send(torch.ones(250), 1)
elif rank == 1:
    dist.recv(torch.ones(250), 0)
"""

_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__", "__getitem__")
_ASK_THE_MAGICS = """
import contextlib, io, json, re
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

def magics():
    line, cell = (shell.magics_manager.magics[kind] for kind in ("line", "cell"))
    return {*(f"%{name}" for name in line), *(f"%%{name}" for name in cell)}

def help_of(name, line=""):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        shell.run_line_magic(name, f"{line} --help")
    return said.getvalue()

before = magics()
shell.extension_manager.load_extension("nbdist")
helps = dict.fromkeys(sorted(magics() - before), "")
helps.update({"%nbdist": help_of("nbdist"), "%%distributed": help_of("distributed")})
for name in re.findall(r"^  (\\w+)  +\\S", helps["%nbdist"], re.M):
    helps[f"%nbdist {name}"] = help_of("nbdist", name)
print(json.dumps(helps))
"""


def live_objects(cluster):
    """One of each class that calls give back, by the way to get it."""
    result = cluster.run(f"{TRACED_CELL}print(rank)", trace=True)
    trace, status = cluster.trace, cluster.status()
    job = cluster.run("pass", background=True)
    job.wait()
    try:
        cluster.run("1 / 0")
    except nbdist.RankError as raised:
        error = raised
    return {
        "Cluster": cluster,
        "Cluster.options": cluster.options,
        "Cluster.status()": status,
        "Cluster.status().ranks[0]": status.ranks[0],
        "Cluster.trace": trace,
        "Cluster.trace.rows[0]": trace.rows[0],
        "Context": nbdist.context(),
        "Job": job,
        "RankError": error,
        "RankError.failures[0]": error.failures[0],
        "Result": result,
        "Result.outputs[0]": result.outputs[0],
    }


def timing_objects(folder):
    found = {}
    for kind in ("p2p", "collectives"):
        result = nbdist.load_timings(folder / f"{kind}.json")
        found[f"Cluster.{kind}()"] = result
        found[f"Cluster.{kind}().rows[0]"] = result.rows[0]
        found[f"Cluster.{kind}().machine[0]"] = result.machine[0]
        found[f"Cluster.{kind}().compare()"] = result.compare(result)
    return found


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def describe_member(holder, name):
    """Raises AttributeError if there is none. It may be hidden from dir()."""
    kind = holder if inspect.isclass(holder) else type(holder)
    if isinstance(getattr(kind, name, None), property | functools.cached_property):
        return {"kind": "value"}  # not evaluated: `client` would start a controller
    member = getattr(holder, name)
    if inspect.isroutine(member):
        return {"kind": "method", "parameters": parameters(member)}
    return {"kind": "value"}


def describe_fields(holder):
    """The default of each of a dataclass's fields."""
    found = {}
    for each in dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ():
        made = each.default_factory is not dataclasses.MISSING
        default = each.default_factory() if made else each.default
        found[each.name] = None if default is dataclasses.MISSING else repr(default)
    return found


def describe_object(holder):
    ours = [each for each in type(holder).__mro__ if each.__module__.startswith("nbdist")]
    names = {name for each in ours for name in vars(each)} | set(getattr(holder, "__dict__", ()))
    public = sorted(name for name in names if name[0] != "_" or name in _PROTOCOLS)
    return {
        "members": {name: describe_member(holder, name) for name in public},
        "fields": describe_fields(holder),
    }


def describe_name(name):
    value = getattr(nbdist, name)
    if not inspect.isclass(value):
        if callable(value):
            return {"kind": "function", "parameters": parameters(value)}
        return {"kind": type(value).__name__}
    found = {"kind": "class"}
    is_error = issubclass(value, BaseException)
    if is_error:
        found["bases"] = [each.__name__ for each in value.__mro__[1:-1]]
    # Only nbdist can make a Cluster or a Job, so their constructors are no part of the interface.
    if (is_error or dataclasses.is_dataclass(value)) and inspect.isfunction(value.__init__):
        found["parameters"] = parameters(value)
    return found


def flags_in(text):
    """Each spelling of each flag in a help text: whether it takes a value, and which words."""
    found = {}
    for spellings, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)(?: (\S+))?$", text, re.M):
        takes = "a value" if value else "no value"
        takes += " or none" if re.fullmatch(r"\[\w+\]", value) else ""
        words = [word for word in value.split("|") if "|" in value and word.islower()]
        found.update({flag: {"takes": takes, "words": words} for flag in spellings.split(", ")})
    return found


def _python_says(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def describe_magics():
    helps = json.loads(_python_says("-c", _ASK_THE_MAGICS))
    helps["%nbdist"] = ""  # its flags are those of its commands
    return {name: flags_in(text) for name, text in helps.items()}


def describe_terminal():
    names = re.findall(r"^  (\w+)  +\S", _python_says("-m", "nbdist", "--help"), re.M)
    with ThreadPoolExecutor(2) as pool:
        helps = pool.map(lambda name: _python_says("-m", "nbdist", name, "--help"), names)
    return {f"nbdist {name}": flags_in(text) for name, text in zip(names, helps, strict=True)}
