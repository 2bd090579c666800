import json
import os
import subprocess
import sys
from unittest import mock

import nbformat
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from live_kernel import wait_until

from nbdist import cli

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

FSDP = [
    "%load_ext nbdist",
    "ranks, lr, steps = 2, 0.05, 3\nsizes = [8, 16]",
    "%nbdist start --nproc $ranks --device cpu --threads 1 --env 'GREETING=a \"b\"'\n"
    "%nbdist push lr steps sizes",
    '''%%distributed --ranks 1
import pathlib
pathlib.Path("text").write_text(f"""one
  two {rank}""");''',
    "%nbdist auto on",
    """import os
from torch.distributed.fsdp import fully_shard
assert open("text").read() == "one\\n  two 1" and os.environ["GREETING"] == 'a "b"'
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(*sizes), torch.nn.GELU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(fully_shard(model).parameters(), lr=lr)
data = torch.randn(world_size, 4, 8)[rank]""",
    "%%local\nraise_on_the_ranks = get_ipython().kernel",
    """%%time
losses = []
for _ in range(steps):
    loss = model(data).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
with open(f"losses-{rank}", "w") as file:
    print(*losses, file=file)""",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save(*sources):
    new = nbformat.v4.new_code_cell
    cells = [new(each) if isinstance(each, str) else each for each in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "train.ipynb")


@pytest.fixture
def export(folder, capsys):
    """Gives the script and the notes."""

    def export(*sources, flags=()):
        save(*sources)
        status = cli.main(["export", "train.ipynb", "--json", *flags])
        said = capsys.readouterr()
        assert status == 0, said.err
        script = (folder / "train.py").read_text()
        compile(script, "train.py", "exec")
        return script, json.loads(said.out)["notes"]

    return export


def run_script(folder):
    """Under torchrun, where IPython cannot be imported."""
    (folder / "blocked").mkdir()
    (folder / "blocked/IPython.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(folder / "blocked"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [*TORCHRUN, "train.py"],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def take_losses(folder):
    files = sorted(folder.glob("losses-*"))
    losses = [file.read_text().split() for file in files]
    for file in (*files, folder / "text"):
        file.unlink()
    return losses


def test_fsdp2_gives_the_same_losses_in_the_notebook_and_in_its_script(new_kernel, folder):
    save(*FSDP)
    for source in FSDP:
        new_kernel.run(source)
    in_notebook = take_losses(folder)
    assert len({loss for each in in_notebook for loss in each}) == 2 * 3

    said = new_kernel.run("%nbdist export train.ipynb -o train.py").text
    assert "Cells 2,7: Code that runs in the notebook's own kernel is left out" in said
    assert "nbdist" not in (folder / "train.py").read_text().partition("\n")[2]
    run_script(folder)
    assert take_losses(folder) == in_notebook


@pytest.mark.parametrize("has_nbdist", [True, False])
def test_a_script_prints_what_it_logs_with_nbdist_or_without(export, folder, has_nbdist):
    script, notes = export(
        """%%distributed --device cpu
loss = torch.zeros(())
for _ in range(500):
    loss += rank + 1
    nbdist.log({"train/loss": loss})
loss.zero_();"""
    )
    if not has_nbdist:
        (folder / "train.py").write_text(f"import sys; sys.modules['nbdist'] = None\n{script}")
    lines = run_script(folder).splitlines()
    assert {f"[rank {r}] step 499: train/loss {500 * (r + 1)}" for r in (0, 1)} <= set(lines)
    assert len(lines) < 20 and notes == []


@pytest.mark.parametrize("end", ["", "exit()"])
def test_a_script_ends_well_while_a_thread_of_gloo_still_needs_python(export, folder, end):
    """Freeing a collective's tensors needs Python too, but is seldom late enough to show it."""
    export(
        f"""%%distributed
import threading, time
group = dist.group.WORLD  # keeps its threads, as a device mesh does
reduced = threading.Event()
def linger(_):
    reduced.set()
    for _ in range(20): time.sleep(0.002)
if rank == 1: dist.recv(torch.ones(1), 0)
future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
if rank == 0: dist.send(torch.ones(1), 1)  # only now, so that gloo's thread calls linger
reduced.wait()
{end}"""
    )
    run_script(folder)


def test_a_pasted_script_with_shell_commands_and_spawned_workers_runs(export, folder):
    export(
        """%%distributed
from __future__ import annotations
dist.init_process_group(
    "gloo",
)
%env WORD=hello
for _ in range(1):
    !echo "é" > said
%time total = torch.ones(1)
dist.destroy_process_group()""",
        """%%distributed --ranks 0
class Data(list): pass
loader = torch.utils.data.DataLoader(Data([7]), num_workers=1, multiprocessing_context="spawn")
display(list(loader))""",
        "%%distributed\nimport os\ndist.all_reduce(total)\ntotal.item(), os.environ['WORD']",
    )
    said = run_script(folder)
    assert (said.count("[tensor([7])]"), said.count("(2.0, 'hello')")) == (1, 2)
    assert (folder / "said").read_text() == "é\n"


def test_the_job_script_runs_on_two_nodes(slurm, export, folder):
    word = "it's $(touch spoiled) `touch spoiled`"
    (folder / "nbdist.toml").write_text(
        f'env.WORD = "{word}"\nsetup = "export NODE=$(hostname) # for the test"\n'
        f"slurm-arg = [{json.dumps('--comment=a #b ' + chr(34) + word)}]"
    )
    export(
        """%%distributed --nnodes 2 --nproc 1 --cpus-per-rank 3 --device cpu --time 5m
import json, os, subprocess
job = ["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%C|%l|%k"]
facts = [*map(os.environ.get, ["NODE", "WORD", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"])]
facts.append(subprocess.check_output(job, text=True).strip())
gathered = [None] * world_size
dist.all_gather_object(gathered, facts)""",
        "%%distributed --ranks 0\nwith open('facts', 'w') as file: json.dump(gathered, file)",
        flags=["--sbatch", "job.sh"],
    )
    job = slurm.run("sbatch", "--parsable", "job.sh")
    try:
        wait_until(lambda: job not in slurm.jobs(), "the job's end", 240)
    finally:
        subprocess.run(["scancel", job])
    assert (folder / "facts").exists(), (folder / f"slurm-{job}.out").read_text()
    first, second = json.loads((folder / "facts").read_text())
    assert first[0] != second[0]
    assert first[1:] == second[1:] == [word, "3", "3", f'6|5:00|a #b "{word}']
    assert not (folder / "spoiled").exists()


def test_a_job_gets_its_gpus_share_of_the_cpus(slurm, export, folder):
    export("%%distributed --nproc 8\npass", flags=["--sbatch=job.sh", "--nproc=2", "--nnodes=1:3"])
    lines = (folder / "job.sh").read_text().splitlines()
    asked = {line.removeprefix("#SBATCH ") for line in lines}
    assert {"--nodes=1-3", "--ntasks-per-node=1", "--gpus-per-node=2", "--cpus-per-task=8"} <= asked
    slurm.run("sbatch", "--test-only", "job.sh")


def test_away_from_slurm_the_cpu_count_is_said_to_be_a_guess(export, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    _, notes = export("%%distributed --nproc 4 --threads 2\npass", flags=["--sbatch", "job.sh"])
    assert "#SBATCH --cpus-per-task=8\n" in (folder / "job.sh").read_text()
    assert any("--cpus-per-rank" in note for note in notes)


@pytest.mark.parametrize(
    ("before", "carried"),
    [
        ("x = -1e-3", "-0.001"),
        ("n = 4\nx: int = n * 2**10", "4 * 2 ** 10"),
        ("x = dict(a=[1], b='c')\nprint(x)", "{'a': [1], 'b': 'c'}"),
        ("x = 1\nx = 2\nuse(x)", "2"),
        ("x = load()", None),
        ("x = 1\nx += 1", None),
        ("x = 1\nif big: x = 2", None),
        ("x = 1\nfor x in y: pass", None),
        ("x = 1\n%nbdist pull x", None),
        ("x = 1\n%time x = 2", None),
        ("x = 1\n%run other.py", None),
        ("x = 1\nfrom other import *", None),
        ("x = []\nx.append(1)", None),
        ("x = {}\ny = x\ny['a'] = 1", None),
        ("def f(): x.append(1)\nx = []\nf()", None),
        ("def f():\n  global x\n  x = 2\nx = 1\nf()", None),
    ],
)
def test_a_pushed_value_is_carried_only_if_it_is_certain(export, before, carried):
    script, notes = export(before, "%nbdist push x", "%%distributed\nuse(x)")
    assigned = [line.removeprefix("x = ") for line in script.split("\n") if line[:4] == "x = "]
    assert assigned == ([carried] if carried else [])
    assert any(note.startswith("Cell 2: x is pushed") for note in notes) == (not carried)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("%%distributed\nif True:\n    %timeit f()", "%timeit f()"),
        ("%%distributed\nfiles = !ls", "!ls"),
        ("%%distributed\n!echo $rank", "!echo $rank"),
        ("%%distributed\n%%bash\necho", "%%bash"),
        ("%%distributed\nawait f()", "await"),
        ("%%distributed\nx = (", "not valid"),
        ("%%distributed\nfrom IPython.display import HTML", "IPython"),
        ("%%distributed --timeout 5\npass", "--timeout"),
        ("%%distributed --ranks $n\npass", "the cell is left out"),
        ("%%distributed --threads {n + 1}\npass", "--threads"),
        ("%%distributed --bind none\npass", "--bind none"),
        ("%%distributed --partition gpu\npass", "--sbatch"),
        ("%%distributed\nif done: sys.exit()", "ends the script"),
        ("%%distributed --dry-run\npass", "the cell is left out"),
        ("%%distributed --check-nan\npass", "goes on past a NaN"),
        ("%%distributed --profile\npass", "--profile"),
        ("%nbdist show x['it\\'s']", "show x["),
        ("%nbdist diff model", "whether or not the ranks agree"),
        ("%nbdist peek loss", "peek loss"),
        ("%%distributed\nimport nbdist\nnbdist.compare(a, b, x)", "the script needs nbdist"),
        ("%nbdist sync model", "sync model"),
        ("%nbdist restart", "new, empty ranks"),
        ("%nbdist save run", "saves nothing there"),
        ("%nbdist load run", "lacks those variables"),
        ("%nbdist rollback", "results may differ"),
        ("%%distributed --atomic\npass", "the script ends"),
        ("%%distributed --autosave run\npass", "saves nothing at the job's end"),
        ("%%distributed --release-idle 5m\npass", "--release-idle 300 is left out"),
        ("for n in (1, 2):\n    %nbdist push n", "push n"),
        ("nbdist.current().run('x = 1')", "Python interface"),
        ("%env NCCL_DEBUG=INFO", "--env"),
        (
            nbformat.v4.new_code_cell(
                "%%distributed\n1/0", metadata={"tags": ["raises-exception"]}
            ),
            "tag",
        ),
    ],
)
def test_what_cannot_be_carried_is_named_with_its_cell(export, source, named):
    _, notes = export("n = count()", "%%distributed\npass", source)
    assert any(note.startswith("Cell 3: ") and named in note for note in notes), notes


def test_a_cells_last_value_is_shown_and_a_dry_run_is_not_run(export, capsys):
    cells = ["%%distributed\nsum([1, 2])", "%%distributed\n[].sort()", "%%distributed\nabs(5);"]
    script, _ = export("%%distributed --dry-run\nnever()", *cells)
    assert "import sys" in script
    exec(script[script.index("# %% Cell 1") :], {"sys": sys, "torch": mock.Mock()})
    assert capsys.readouterr().out == "3\n"


def test_headings_become_comments_and_other_text_stays_out(export):
    heading = nbformat.v4.new_markdown_cell("## Train\x0cimport evil\nSome text.")
    script, notes = export(heading, "%%distributed --ranks 0,2\nfor rank in []: pass")
    assert '# %% Cell 2: Train\n# import evil\nif int(os.environ["RANK"]) in (0, 2):\n' in script
    assert "Some text" not in script
    assert not notes


@pytest.mark.parametrize(
    ("argv", "status", "words"),
    [
        ([], 2, "Name a notebook"),
        (["missing.ipynb"], 1, "Cannot read missing.ipynb"),
        (["mine.py"], 1, "not a Jupyter notebook"),
        (["train.ipynb", "-o", "mine.py"], 1, "no export made it"),
        (["train.ipynb", "-o", "train.ipynb"], 2, "different files"),
        (["train.ipynb", "-o", "no/such.py"], 1, "Cannot write"),
        (["train.ipynb", "--sbatch=j", "--slurm-arg=--comment=a\nb"], 2, "one line"),
    ],
)
def test_a_bad_export_is_refused_and_writes_nothing(folder, capsys, argv, status, words):
    save("%%distributed\npass")
    (folder / "mine.py").write_text("mine")
    before = {path: path.read_text() for path in folder.iterdir()}
    assert cli.main(["export", *argv]) == status
    assert words in capsys.readouterr().err
    assert {path: path.read_text() for path in folder.iterdir()} == before


pieces = st.sampled_from(
    [
        *("%%distributed", " --ranks 0", " --nproc $x", "%nbdist push x", "%nbdist auto on"),
        *("%nbdist stop", "%%time", "%time ", "!a", "?", "x", " = ", "1", "[", "]", "'''", "#"),
        *("\n", "\n", "\n", "    ", "if x:", ";", "\\", "{", "}", "\0", "\x0c", "é", "global x"),
    ]
)
cells = st.builds(
    str.__add__, st.sampled_from(["", "%%distributed --ranks 1\n"]), st.lists(pieces).map("".join)
)


@settings(suppress_health_check=list(HealthCheck), deadline=None, derandomize=True)
@given(st.lists(cells, max_size=3))
def test_any_cells_give_a_script_or_our_own_error(folder, sources):
    save(*sources)
    if cli.main(["export", "train.ipynb"]) == 0:
        assert "torch" in compile((folder / "train.py").read_text(), "train.py", "exec").co_names
