"""Make a release's folder here, with the nbdist that Python imports:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make_files.py COMMIT

The tests find the new folder by themselves. The folder of an earlier release is never changed.

nbdist writes every file but its inputs: nbdist.toml and the notebooks, which it is seen to accept.
Afterwards this machine's paths become ones in /home/ada, its name becomes node1, and its boot id
and kernel version become made-up ones. The keys are those of clusters that have ended. Scripts and
notebooks end in .txt, so that no formatter touches them.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import interface

import nbdist

TOML = """\
format = 1
preset = "laptop"
preload = ["colorsys", "wave"]
env = { FROM_DEFAULTS = "yes" }

[presets.laptop]
nproc = 2
device = "cpu"
backend = "gloo"
bind = "none"
threads = "1"
env = ["FROM_PRESET=a b"]
launcher = "local"
standalone = true
start_timeout = 240
rdzv-id = "tuesday"
dry-run = false

[presets.big]
partition = "gpu"
account = "physics"
qos = "high"
time = "2h"
constraint = "a100"
reservation = "course"
nnodes = "2:4"
last-call = 12.5
nproc-per-node = 4
gpus-per-node = "a100:4"
cpus_per_rank = 8
mem = "64G"
slurm-arg = ["--exclusive", "--comment=nightly"]
setup = "module load cuda"
python = "venv/bin/python"
interface = "ib0"
master-port = 29511
keep = "90m"

[presets.job]
jobid = 4242
keep = true

[presets.lab]
hosts = ["node1", "node2"]
gpus = [0, 2]
rdzv-backend = "c10d"
rdzv-endpoint = "node1:29411"
master-addr = "node2"

[presets.by-hand]
launcher = "external"
join-file = "shared/join.json"
nnodes = 3
"""

# An export starts nothing, and puts each option in the script, the job script or a note.
IN_AN_EXPORT = {
    "laptop": [
        *("import colorsys", "import wave", "FROM_DEFAULTS=yes", "FROM_PRESET='a b'"),
        *("--nproc-per-node=2", '"gloo"', '"cpu"', "set_num_threads(1)", "--bind none"),
        *("--start-timeout 240", "--rdzv-id tuesday"),
    ],
    "big": [
        *("--partition=gpu", "--account=physics", "--qos=high", "--time=120"),
        *("--constraint=a100", "--reservation=course", "--nodes=2-4", "--last-call 12.5"),
        *("--nproc-per-node=4", "a100:4", "--cpus-per-task=32", "--mem=64G", "--exclusive"),
        *("--comment=nightly", "module load cuda", "{folder}/venv/bin/python", "IFNAME=ib0"),
        *("MASTER_PORT=29511", "--keep 5400", "FROM_DEFAULTS=yes"),
    ],
    "job": ["--jobid 4242", "--keep 3600"],
    "lab": [
        *("--hosts node1,node2", "[0, 2]", "--rdzv-backend c10d"),
        *("--rdzv-endpoint node1:29411", "--master-addr node2"),
    ],
    "by-hand": ["--join-file {folder}/shared/join.json", "--nodes=3"],
}

MACHINE = {
    "name": "node1",
    "numa": [
        {"id": 0, "cpus": "0-3,8-11", "distances": [10, 21]},
        {"id": 1, "cpus": "4-7,12-15", "distances": [21, 10]},
    ],
    "threads_per_core": 2,
    "smt_offset": 8,
    "gpus": [
        {"numa": numa, "vendor": "nvidia", "name": "A100", "pci": pci, "uuid": f"GPU-{pci[5:7]}"}
        for numa, pci in ((1, "0000:17:00.0"), (1, "0000:65:00.0"), (0, "0000:ca:00.0"))
    ],
    "visible_gpus": [2, 0],
    "allowed_cpus": "1-7,9-15",
    "cpu_quota": 12.5,
    "in_slurm_job": True,
    "l3": ["0-3,8-11", "4-7,12-15"],
    "notes": ["A made-up machine."],
}

# Each writes rank-N.json, with what SCRIPT_RESULTS has for it.
NOTEBOOKS = {
    "plain": [
        "%load_ext nbdist\n",
        "%nbdist start --nproc 2 --device cpu",
        "scale = 10",
        "%nbdist push scale",
        "%%distributed\nx = torch.tensor([rank + 1.0]) * scale\ndist.all_reduce(x)\ndisplay(x)",
        "%%distributed --ranks 1\n!true\nx += 1",
        "%%distributed\nimport json, pathlib\n"
        "pathlib.Path(f'rank-{rank}.json').write_text(json.dumps([x.item(), world_size]))",
    ],
    "spawning": [
        "%load_ext nbdist\n",
        "%%distributed --nproc 2\nimport json, multiprocessing, os, pathlib\n"
        "def triple(number, answers):\n    answers.put(3 * number)",
        "%%distributed\nspawning = multiprocessing.get_context('spawn')\n"
        "answers = spawning.Queue()\n"
        "child = spawning.Process(target=triple, args=(rank + 1, answers))\n"
        "child.start()\nchild.join()\nassert child.exitcode == 0\n"
        "x = torch.tensor([answers.get()])\ndist.all_reduce(x)",
        "%%distributed\n"
        "found = [x.item(), os.environ['COLOUR'], colorsys.__name__, os.environ['WAS_SET_UP']]\n"
        "pathlib.Path(f'rank-{rank}.json').write_text(json.dumps(found))",
    ],
}
SCRIPT_RESULTS = {"plain": [[30, 2], [31, 2]], "spawning": [[9, "red", "colorsys", "yes"]] * 2}


def terminal(*arguments):
    # With no sinfo to find, an export does not describe this machine's Slurm.
    command, environ = [sys.executable, "-m", "nbdist", *arguments], {**os.environ, "PATH": "none"}
    return subprocess.run(
        command, env=environ, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def write_json(name, data):
    Path(name).write_text(json.dumps(data, indent=1) + "\n")


def make_scripts():
    for name, sources in NOTEBOOKS.items():
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [{**empty, "source": source} for source in sources]
        notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
        write_json(f"{name}.ipynb", notebook)
    terminal("export", "plain.ipynb")
    terminal(
        *("export", "spawning.ipynb", "--sbatch", "spawning.sh", "--device", "cpu"),
        *("--backend", "gloo", "--threads", "1", "--env", "COLOUR=red", "--preload", "colorsys"),
        *("--partition", "short", "--time", "8h", "--setup", "export WAS_SET_UP=yes"),
    )
    write_json("script-results.json", SCRIPT_RESULTS)
    texts = ["plain.ipynb", "plain.py", "spawning.py", "spawning.sh"]
    return {"script-results.json": "script-results.json"} | {name: f"{name}.txt" for name in texts}


def make_topology():
    write_json("given.json", MACHINE)
    terminal("topology", "--from", "given.json", "--save", "machine.json")
    Path("plan.json").write_text(terminal("topology", "--from", "machine.json", "--json"))
    return ["machine.json", "plan.json"]


def make_presets():
    Path("nbdist.toml").write_text(TOML)
    cell = {"cell_type": "code", "metadata": {}, "source": "%%distributed\npass"}
    write_json("empty.ipynb", {"nbformat": 4, "cells": [cell]})
    for preset, pieces in IN_AN_EXPORT.items():
        said = terminal("export", "empty.ipynb", "--sbatch", "job.sh", "--json", "--preset", preset)
        said += Path("empty.py").read_text() + Path("job.sh").read_text()
        missing = [each for each in pieces if each.format(folder=Path.cwd()) not in said]
        assert not missing, (missing, said)
    with nbdist.start() as cluster:
        options = {name: getattr(cluster.options, name) for name in cluster.options.sources}
    write_json("presets.json", {"started": options, "exported": IN_AN_EXPORT})
    return ["nbdist.toml", "presets.json"]


def make_timings(cluster):
    p2p = cluster.p2p(sizes=[8, 40000], budget=0.5)
    collectives = cluster.collectives(sizes=[4096], budget=0.5)
    cluster.run(interface.TRACED_CELL, trace=True)
    names = []
    for kind, result in {"p2p": p2p, "collectives": collectives, "trace": cluster.trace}.items():
        for name in (f"{kind}.json", f"{kind}.csv"):
            result.save(name)
            names.append(name)
    return names


def make_listing(cluster, commit):
    objects = interface.live_objects(cluster) | interface.timing_objects(Path.cwd())
    listing = {
        "version": nbdist.__version__,
        "commit": commit,
        "names": {name: interface.describe_name(name) for name in nbdist.__all__},
        "objects": {name: interface.describe_object(each) for name, each in objects.items()},
        "magics": interface.describe_magics(),
        "terminal": interface.describe_terminal(),
    }
    write_json("interface.json", listing)
    return ["interface.json"]


def make_join_file():
    live = Path("live.json").absolute()
    options = {"nproc": 2, "device": "cpu", "env": {"COLOUR": "red"}, "preload": ["colorsys"]}
    with ThreadPoolExecutor(1) as pool:
        start = pool.submit(
            nbdist.start, join_file=live, standalone=True, rdzv_id="tuesday", **options
        )
        while not (live.exists() or start.done()):
            time.sleep(0.02)
        shutil.copy(live, "join.json")
        with subprocess.Popen([sys.executable, "-m", "nbdist", "join", live]):
            start.result().stop()
    return ["join.json"]


def make_folder(work, commit):
    """Gives the name under which to store each file."""
    renamed = make_scripts()
    names = [*make_topology(), *make_join_file(), "record.json"]
    with nbdist.start(nproc=2, device="cpu", keep="10m") as cluster:
        shutil.copy(work / "nbdist" / "clusters" / f"{cluster.id}.json", "record.json")
        names += make_timings(cluster)
        names += make_listing(cluster, commit)
    names += make_presets()  # last, or its defaults would reach the others
    return renamed | {name: name for name in names}


def neutral(text, work):
    places = {each: f"/home/ada/lib{n}" for n, each in enumerate(sys.path) if each} | {
        str(work): "/home/ada/work",
        str(Path(nbdist.__file__).parents[1]): "/home/ada/nbdist",
        str(Path(__file__).parent): "/home/ada/scripts",
        sys.prefix: "/home/ada/venv",
        sys.base_prefix: "/home/ada/python",
    }
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    text = re.sub(pattern, lambda found: places[found[0]], text)
    text = re.sub(r'(?<="boot": ")[0-9a-f-]{36}', "00000000-0000-0000-0000-000000000001", text)
    text = text.replace(os.uname().release, "6.1.0")
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node1", text)


def main(commit):
    target = Path(__file__).with_name(nbdist.__version__)
    if target.exists():
        sys.exit(f"{target} exists.\nRun this with the nbdist of a new release.")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        os.environ.update(XDG_CONFIG_HOME=str(work), XDG_STATE_HOME=str(work), TMPDIR=str(work))
        tempfile.tempdir = None
        os.chdir(work)
        names = make_folder(work, commit)
        target.mkdir()
        for name, stored in names.items():
            (target / stored).write_text(neutral(Path(name).read_text(), work))
    print(f"Wrote {target} with {nbdist.__file__}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
