"""The manual and the notebooks say only what works."""

import getpass
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import nbformat
import pytest
from joining import Joining
from live_kernel import PATIENCE, Kernel
from ssh_hosts import ssh_hosts  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# The Slurm notebook has a test of its own, beside the launcher's.
NOTEBOOKS = sorted(path for path in ROOT.glob("notebooks/*.ipynb") if "slurm" not in path.name)


def name(path):
    return path.name


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def blocks(page):
    """The kind and the text of each fenced block."""
    found = re.findall(r"^ *(```|~~~)+(.*?)\n(.*?)^ *\1+$", page.read_text(), re.M | re.S)
    return [(kind.strip(), textwrap.dedent(text)) for _, kind, text in found]


def examples(page, kind):
    return [text for its_kind, text in blocks(page) if its_kind == kind]


def each_example(kind):
    return pytest.mark.parametrize(
        ("page", "example"),
        [
            pytest.param(page, example, id=f"{page.name}-{number}")
            for page in PAGES
            for number, example in enumerate(examples(page, kind), 1)
        ],
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder and home, with this environment's commands on the PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return tmp_path


def shell(line, **more):
    ran = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=PATIENCE, **more)
    assert ran.returncode == 0, f"{line}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_is_output_or_of_a_kind_that_runs(page):
    assert {kind for kind, _ in blocks(page)} <= {"python", "ipython", "sh", "toml", "text"}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=name)
def test_the_python_examples_run_in_the_order_of_their_page(page, request):
    cells = examples(page, "python")
    if re.search(r"--(nnodes|partition|jobid)", "".join(cells)):
        request.getfixturevalue("slurm")
    kernel = request.getfixturevalue("new_kernel")
    for code in cells:
        (kernel.fail if code.rstrip().endswith("# fails") else kernel.run)(code)
    kernel.run("%nbdist stop")


@each_example("ipython")
def test_an_example_for_several_nodes_runs(page, example, request):
    if "--launcher external" not in example:
        request.getfixturevalue("ssh_hosts" if "--hosts" in example else "slurm")
    folder = request.getfixturevalue("folder")
    with Kernel(cwd=folder) as kernel:
        kernel.run("%load_ext nbdist")
        if "--preset" in example:  # which loads a site's modules
            (folder / "nbdist.toml").write_text(examples(page, "toml")[0])
            assert "salloc" in kernel.run(f"{example.strip()} --dry-run").text
            return
        cell = kernel.begin(example.replace("me@", f"{getpass.getuser()}@"))
        joins = []
        if "--launcher external" in example:
            printed = re.compile(r"nbdist join \S+")
            kernel.follow(cell, lambda _: printed.search(cell.text))
            joins = [subprocess.Popen(printed.search(cell.text)[0].split()) for _ in range(2)]
        assert kernel.finish(cell).status == "ok", cell.text
        kernel.run("import nbdist; assert len(nbdist.current().status().nodes) > 1")
        kernel.run("%%distributed\ndist.barrier()")
        kernel.run("%nbdist stop")
        assert [join.wait(PATIENCE) for join in joins] == [0] * len(joins)


@each_example("toml")
def test_each_preset_of_an_example_could_be_started(page, example, folder, request):
    if "partition" in example:
        request.getfixturevalue("slurm")
    (folder / "nbdist.toml").write_text(example)
    presets = re.findall(r"\[presets\.(\w+)\]", example)
    assert presets
    for preset in presets:
        start = f"import nbdist; nbdist.start(preset={preset!r}, dry_run=True)"
        assert "Dry run" in shell(shlex.join([sys.executable, "-c", start]))


# Too slow to run twice. Each has the file that runs it, and the line there that does.
RUN_ELSEWHERE = {
    "pip install .": (".ci/install-check", r'^ *"\$1/bin/pip" install .*"\$2"$'),
    "nbdist demo": ("tests/test_cli.py", r'^ *demo = nbdist\("demo"\)$'),
}


@each_example("sh")
def test_a_shell_example_runs(page, example, folder, request):
    if re.search(r"^(srun|sbatch) ", example, re.M):
        request.getfixturevalue("slurm")
    (folder / "tests").symlink_to(ROOT / "tests")
    cell = nbformat.v4.new_code_cell("%%distributed --nproc 1\ndist.barrier()")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "train.ipynb")
    for line in example.splitlines():
        line = line.partition("#")[0].strip()
        # Each process that a launcher starts imports torch anew.
        line = re.sub(r"(-per-node) 8\b", r"\1 1", line).replace("-n 16", "-n 2")
        if line in RUN_ELSEWHERE:
            file, its_line = RUN_ELSEWHERE[line]
            assert re.search(its_line, (ROOT / file).read_text(), re.M), f"{file} must run {line}"
        elif line.startswith("make "):
            assert "python -m" in shell(f"{line} --dry-run", cwd=ROOT)
        elif "nbdist join FILE" in line:
            join_by(line, folder)
        else:
            shell(re.sub("^sbatch", "sbatch --test-only", line))  # tests/export runs a job


def join_by(line, folder):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"needs {program}")
    open_mpi = ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe")
    environ = {**os.environ, **{f"OMPI_{name}": "1" for name in open_mpi}}
    with Joining(folder, device="cpu") as joining:
        launcher = joining.run(*line.replace("FILE", joining.file.name).split(), env=environ)
        joining.cluster.run("dist.barrier()")
        joining.cluster.stop()
        assert launcher.wait(PATIENCE) == 0


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_a_notebook_runs_under_nbval(notebook):
    if "fsdp2" in notebook.name and version("torch").startswith("2.9."):
        pytest.skip("this torch prints a warning that the notebook's saved output lacks")
    nbval = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-q"]
    ran = subprocess.run(
        [*nbval, "-p", "no:cacheprovider", notebook], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("nbdist/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # a message may be wrapped over lines
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in source] == []
