"""Whatever is typed, and whatever a file holds, is either usable or refused with our own error.

The examples are the same on every run. NBDIST_FUZZ=5000 tries that many random ones for each test.
"""

import codecs
import contextlib
import copy
import functools
import itertools
import json
import math
import operator
import os
import re
import socket
import threading
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
import zmq
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from made_up_timings import p2p

import nbdist
from nbdist.cli import TERMINAL
from nbdist.cluster import kept
from nbdist.commands.topology_report import planned
from nbdist.export.files import export
from nbdist.head import signatures
from nbdist.launch import join_file
from nbdist.notebook.commands import NOTEBOOK
from nbdist.options import presets
from nbdist.options.cell import CELL_OPTIONS, CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions, spell_options
from nbdist.options.parser import options_of, read_keywords
from nbdist.protocol import cluster_record
from nbdist.protocol.agent_config import AgentConfig, ForkserverConfig, Keys
from nbdist.system.processes import birth_of
from nbdist.timings.options import CollectiveOptions, P2POptions
from nbdist.timings.sweeps.measurements import CollectiveRow
from nbdist.timings.sweeps.results import CollectivesResult

EXAMPLES = int(os.environ.get("NBDIST_FUZZ", 0))
fuzz = settings(
    max_examples=EXAMPLES or 30,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path


# Options

OF_COMMANDS = [
    option
    for table in (NOTEBOOK, TERMINAL)
    for command in table.commands.values()
    for option in command.options
]
OPTIONS = list(dict.fromkeys([*CELL_OPTIONS, *OF_COMMANDS]))
SENT_TO_THE_HEAD = [
    (kind, options_of(kind)) for kind in (CellOptions, P2POptions, CollectiveOptions)
]
ODD_TEXTS = ["", " ", "\0", "~\0/", "\x1b", "\ud800", "\u0663", "\u00b2", "a\nb", "<&>", "9" * 5000]
ODD_NUMBERS = [0, -1, 1, 3, 0.5, 65536, 2**63, 10**400, 5e-324, 1e308, math.inf, math.nan]
ODD_VALUES = [*ODD_TEXTS, *ODD_NUMBERS, None, True, [], {}, [[]], [None], [0, 0], {"a": []}]
PIECES = [*"019-,:.= e[]@/'\"\\#${}", "..", "65535", "9" * 18, "1e99", "all", "KiB", "TB", "h", "d"]
texts = st.lists(st.sampled_from(PIECES + ODD_TEXTS), max_size=7).map("".join)


def use_option(option, value):
    checked = read_keywords({option.name: value}, [option]).get(option.name)
    assert not isinstance(checked, float) or checked < threading.TIMEOUT_MAX
    for kind, its in SENT_TO_THE_HEAD:
        if checked is not None and option in its:
            assert signatures.fits(kind(**{option.name: checked}), kind)
    if checked is not None and option in CLUSTER_OPTIONS:
        use_cluster_options(presets.resolve({option.name: checked}))


def use_cluster_options(options):
    """They can be shown, given to a process, and sent to the head."""
    assert b"\0" not in os.fsencode(spell_options(options.given()))
    assert signatures.fits(options, ClusterOptions)


def test_every_option_takes_or_refuses_every_odd_value():
    import numpy

    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    arrays = [numpy.array(1), numpy.array(0.5), numpy.arange(3), numpy.ones((2, 2))]
    for option in OPTIONS:
        endless = [range(10**11), itertools.count(), [range(10**11)], [(0, range(10**11))]]
        for value in [*ODD_VALUES, *arrays, *endless, deep, 10**5000, b"0", "1e99d", object()]:
            with contextlib.suppress(nbdist.Error):
                use_option(option, value)


@fuzz
@given(texts)
def test_every_option_takes_or_refuses_any_text(text):
    for option in OPTIONS:
        with contextlib.suppress(nbdist.Error):
            use_option(option, text)


@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [
        ("ranks", "0-99999999999", "up to 65535"),
        ("ranks", range(10**11), "65,536"),
        ("nproc", "100000", "to 512"),
        ("nnodes", "1:100000", "to 4096"),
        ("hosts", ",".join(f"h{number}" for number in range(5000)), "4096"),
        ("bind", ":".join(["0-65535"] * 500), "262,144"),
        ("pairs", ",".join(["0-65535"] * 500), "262,144"),
        ("sizes", ",".join(map(str, range(1, 100))), "64 at most"),
        ("timeout", "1e99", "100 years"),
        ("setup", "x" * 200_000, "100,000"),
        ("env", {"A": "x" * 200_000}, "100,000"),
    ],
    ids=lambda each: str(each)[:14],
)
def test_too_much_is_refused_briefly_with_the_limit(name, value, limit):
    with pytest.raises(nbdist.OptionError, match=limit) as refusal:
        read_keywords({name: value}, [next(each for each in OPTIONS if each.name == name)])
    assert len(str(refusal.value)) < 300


# Files: a sound one of each kind, and all that is done with it once it is read


def sound_presets():
    preset = {"partition": "gpu", "nnodes": "1:2", "time": "2h", "python": "~/bin/python"}
    preset |= {"bind": "0:1", "gpus": [1, 0], "keep": True, "env": {"A": 1}, "preload": ["a"]}
    return {"format": 1, "preset": "a", "env": ["B=2"], "nproc": 2, "presets": {"a": preset}}


def use_presets(path):
    options = presets.resolve({"env": {"C": "3"}}, folder=path.parent)
    use_cluster_options(presets.resolve({}, options, path.parent))


def sound_machine():
    nodes = [{"id": n, "cpus": f"{n},{n + 2}", "distances": [10, 20]} for n in (0, 1)]
    gpu = {"vendor": "amd", "pci": "0000:c1:00.0", "uuid": "GPU-1", "name": "MI250X"}
    gpus = [{"index": n, "numa": n, "cpus": f"{n},{n + 2}", **gpu} for n in (0, 1)]
    cpus = {"threads_per_core": 2, "smt_offset": 2, "cores": ["0,2", "1,3"], "l3": ["0,2", "1,3"]}
    job = {"allowed_cpus": "0-3", "cpu_quota": 1.5, "visible_gpus": [1, 0], "in_slurm_job": True}
    return {"format": 1, "name": "m", "numa": nodes, "gpus": gpus, "notes": ["a"], **cpus, **job}


def use_machine(path):
    for flags in ({"device": "cpu"}, {"bind": "local", "gpus": (0,)}, {"bind": "0:1"}, {}):
        with contextlib.suppress(nbdist.Error) if flags else contextlib.nullcontext():
            topology = planned({"from": str(path), "save": "saved.json", **flags})
            repr(topology).encode()
            ElementTree.fromstring(topology._repr_svg_())
            json.dumps(topology.to_json(), allow_nan=False)


@functools.cache
def sound_p2p():
    saved = p2p(1, 3, ["gloo"], [(0, 1), (1, 2)]).to_json()
    link = {name: saved["rows"][0][name] for name in ("backend", "src", "dst", "link", "bytes")}
    return saved | {"slow_links": [link | {"measure": "median_s", "value": 0.3, "typical": 0.1}]}


@functools.cache
def sound_collectives():
    rows = [
        CollectiveRow("gloo", "broadcast", 2, size, "", True, 3, 1, 2, 9, 1, 1) for size in (8, 64)
    ]
    rows.append(CollectiveRow("gloo", "all_to_all", 2, 8, "Not built."))
    return CollectivesResult(
        rows=tuple(rows),
        created="2026-01-01",
        seconds=1.0,
        machine=p2p(1, 2).machine,
        software={"torch": "2.9.0"},
        members=(0, 1),
        crowded=(0, 1),
    ).to_json()


@functools.cache
def sound_result(kind):
    Path("sound.json").write_text(json.dumps(FILES[kind][1]()))
    return nbdist.load_timings("sound.json")


def use_timings(path):
    result = nbdist.load_timings(path)
    for name in ("saved.json", "saved.csv", "saved.svg"):
        result.save(name)
    if picture := Path("saved.svg").read_text():
        ElementTree.fromstring(picture)
    sound = sound_result(result.kind)
    for shown in (result.compare(result), result.compare(sound), sound.compare(result)):
        "".join(shown.bundle().values()).encode()


KEYS = Keys(*["0" * 40] * 3)


def use_address(host, port, keys):
    """All that a connection would do to them first. None is made."""
    assert b"\0" not in host.encode("idna")
    assert type(port) is int and 0 < port < 65536
    with zmq.Context.instance().socket(zmq.DEALER) as unconnected:
        for key in asdict(keys).values():
            unconnected.curve_serverkey = key.encode()


def sound_record():
    here = socket.gethostname(), os.getpid(), birth_of(os.getpid())
    # Another version's, which `list` does not connect to.
    record = cluster_record.ClusterRecord(
        "0123abcd", *here, 1, KEYS, "/tmp/nbdist-0123abcd-x", "/work", "0"
    )
    return {"format": 1, **asdict(record)}


def use_record(path):
    clusters, complaints = kept.survey()
    "".join([kept.describe(clusters), *complaints]).encode()
    record = cluster_record.find(cluster_record.read(path).id)
    use_address("localhost", record.port, record.keys)
    assert Path(record.logs).name.startswith("nbdist-")  # `stop` deletes it


def sound_join_file():
    recipe = ForkserverConfig("/work", {"A": "1"}, ["json"], ["/work"])
    ticket = AgentConfig("0123abcd", [("127.0.0.1", 1)], KEYS, recipe, "/tmp", "external")
    return json.loads(json.dumps({"format": 1, **asdict(ticket)}))


def use_join_file(path):
    ticket = join_file.read(path)
    recipe = ticket.recipe
    for host, port in [ticket.addresses[0], *ticket.addresses]:
        use_address(host, port, ticket.keys)
    assert all(name and "=" not in name for name in recipe.env)
    for text in (ticket.scratch, recipe.folder, *recipe.env, *recipe.env.values(), *recipe.preload):
        assert b"\0" not in os.fsencode(text)
    assert ticket.launcher == "external"


def notebook_of(*sources):
    cells = [{"cell_type": "code", "source": each, "metadata": {"tags": ["a"]}} for each in sources]
    return {"nbformat": 4, "cells": [*cells, {"cell_type": "markdown", "source": "# End"}]}


def sound_notebook():
    return notebook_of(["n = 2\n", "%nbdist push n"], ["%%distributed --nproc $n\n", "n"])


def use_notebook(path):
    "".join(export(path, Path("train.py"), None, {}, ())).encode()
    compile(Path("train.py").read_bytes(), "train.py", "exec", dont_inherit=True)


FILES = {
    "presets": ("nbdist.toml", sound_presets, use_presets),
    "machine": ("machine.json", sound_machine, use_machine),
    "p2p": ("run.json", sound_p2p, use_timings),
    "collectives": ("run.json", sound_collectives, use_timings),
    "record": ("nbdist/clusters/0123abcd.json", sound_record, use_record),
    "join": ("join.json", sound_join_file, use_join_file),
    "notebook": ("train.ipynb", sound_notebook, use_notebook),
}
each_kind = pytest.mark.parametrize("kind", FILES)


def as_toml(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(k)} = {as_toml(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return str(value) if isinstance(value, float) else json.dumps(value)


def written(kind, content):
    if kind == "presets" and isinstance(content, dict):
        return "".join(f"{json.dumps(k)} = {as_toml(v)}\n" for k, v in content.items()).encode()
    return json.dumps(content, indent=1).encode()


def use(kind, data):
    name, _, consume = FILES[kind]
    (path := Path(name).absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    consume(path)


def places(value, place=()):
    """The keys that lead to each part of a value. Two items stand for a whole list."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1})[: len(value)]:
            yield (*place, key)
            yield from places(value[key], (*place, key))


def changed(content, place, value):
    """A copy with another value in this place, or with none for `...`."""
    content = copy.deepcopy(content)
    holder = functools.reduce(operator.getitem, place[:-1], content)
    if value is ...:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return content


@each_kind
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sound_file_is_usable_as_windows_saves_it(kind, encoding):
    use(kind, written(kind, FILES[kind][1]()).decode().replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize(
    ("kind", "place", "value", "cause"),
    [
        ("record", ("birth",), None, "birth cannot be None"),
        ("record", ("keys", "secret"), "short", "a key is damaged"),
        ("record", ("logs",), "/home", "not the cluster's folder"),
        ("join", ("addresses",), [], "no address"),
        ("join", ("addresses", 0, 1), math.inf, "addresses cannot be inf"),
        ("join", ("recipe", "env"), ["A"], "env cannot be"),
        ("machine", ("allowed_cpus",), "0-65535", "up to 8191"),
        ("machine", ("gpus", 0, "index"), 0.5, "index must be a number"),
        ("collectives", ("machine",), [], "no machine"),
        ("collectives", ("rows", 2, "median_s"), 1, "row 2 has no busbw"),
    ],
)
def test_damage_is_refused_with_its_cause(kind, place, value, cause):
    with pytest.raises(nbdist.Error, match=cause):
        use(kind, written(kind, changed(FILES[kind][1](), place, value)))


@pytest.mark.parametrize(
    ("kind", "key"), [("machine", "name"), ("p2p", "created"), ("record", "folder")]
)
def test_text_that_cannot_be_shown_does_not_spoil_a_file(kind, key):
    use(kind, written(kind, changed(FILES[kind][1](), (key,), "a\0\ud800")))


def test_a_join_file_does_not_replace_a_special_file(folder):
    (source := folder / "join.json").write_bytes(written("join", sound_join_file()))
    os.mkfifo(pipe := folder / "pipe")
    with pytest.raises(nbdist.StartError, match="Will not write"):
        join_file.write(pipe, join_file.read(source))
    assert pipe.is_fifo()


@each_kind
@fuzz
@given(data=st.data())
def test_a_file_with_odd_values_is_usable_or_refused(kind, data):
    content = FILES[kind][1]()
    odd = st.sampled_from([..., *ODD_VALUES]) | texts | st.integers(0, 9) | st.floats(0)
    for _ in range(data.draw(st.integers(1, 2))):
        if found := list(places(content)):
            content = changed(content, data.draw(st.sampled_from(found)), data.draw(odd))
    with contextlib.suppress(nbdist.Error):
        use(kind, written(kind, content))


@each_kind
@fuzz
@given(where=st.floats(0, 1), lost=st.sampled_from([0, 1, 10**6]), new=st.binary(max_size=3))
def test_a_file_with_odd_bytes_is_usable_or_refused(kind, where, lost, new):
    sound = written(kind, FILES[kind][1]())
    cut = int(where * len(sound))
    with contextlib.suppress(nbdist.Error):
        use(kind, sound[:cut] + new + sound[cut + lost :])


@each_kind
def test_a_file_that_is_something_else_is_refused_by_name(kind):
    nested = [b"[" * 10**5, b"a = " + b"[" * 10**5, b"a." * 10**5 + b"a = 1"]
    numbers = [b"9" * 5000, b"env.A = 0x" + b"f" * 5000]
    for data in [*nested, *numbers, b"null", b"[]", b"\x89PNG\r\n", codecs.BOM_UTF16_LE + b"{"]:
        with pytest.raises(nbdist.Error, match=FILES[kind][0]):
            use(kind, data)


@pytest.mark.parametrize("kind", ["machine", "p2p", "join", "notebook"])
@pytest.mark.parametrize(
    "path", ["/dev/zero", "/", "missing", "x" * 5000, "~nobody-at-all/x"], ids=len
)
def test_a_path_that_is_no_such_file_is_refused(kind, path):
    with pytest.raises(nbdist.Error):
        FILES[kind][2](Path(path))


CODE = [
    *["%%distributed\n", "%%distributed --ranks 0\n", "%%time\n", "%%local\n", "%nbdist auto on\n"],
    *[
        "%nbdist push n",
        "%nbdist start --nproc $n",
        "%nbdist restart",
        "%time ",
        "%env A=",
        "!",
        "?",
    ],
    *[
        "n = ",
        "n",
        "1",
        "[n]",
        "dict(a=n)",
        "f(",
        "if n:",
        "global n",
        "await ",
        "lambda: ",
        "pass",
    ],
    *["from __future__ import annotations", "dist.init_process_group()", "'''", "f'{", ">>> "],
    *["\n", "\n", "\n ", *"()*,;:#'\\{}%\t\f\r\0\u2028\ud800\ue000\u00e9"],
]
code = st.lists(st.sampled_from(CODE), max_size=8).map("".join)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@fuzz
@given(code, code, code)
def test_any_cells_give_a_script_that_compiles(kernel, first, second):
    cells = (
        kernel,
        "%nbdist push n",
        f"%%distributed\n{first}",
        f"%%distributed --ranks 0\n{second}",
    )
    with contextlib.suppress(nbdist.Error):
        use("notebook", written("notebook", notebook_of(*cells)))


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import (\n    annotations,\n)\nn: Unknown = 2",
        "from __future__ import annotations; n: Unknown = 2",
        "if n:\n    global n\n    n = 2",
        "%time global n\nn = 2",
    ],
)
def test_code_that_only_suits_the_top_of_a_cell_is_kept(source):
    cells = "%%distributed\nn = 1", f"%%distributed --ranks 0\n{source}"
    use("notebook", written("notebook", notebook_of(*cells)))
    assert re.search(r"^ +[^#\n]*\bn.* = 2$", Path("train.py").read_text(), re.M)


@pytest.mark.parametrize(
    "source",
    [
        "n = " + "+".join("1" * 900),
        "+".join("n" * 900),
        "n = 0x" + "f" * 5000,
        "%%time\n" * 500,
        "  if n:\n%cd a\0",
        "n = " + "[" * 500 + "]" * 500,
        "n = 1\n" + "n = n, n\n" * 25,
        "".join(f"{' ' * depth}if n:\n" for depth in range(99)) + " " * 99 + "pass",
    ],
    ids=lambda source: source[:12],
)
def test_code_that_cannot_be_followed_does_not_stop_an_export(source):
    cells = (
        source,
        "%nbdist push n",
        f"%%distributed --ranks 0\n{source}",
        "%%distributed\nkept = 1",
    )
    use("notebook", written("notebook", notebook_of(*cells)))
    assert "\nkept = 1\n" in Path("train.py").read_text()
