"""The manual and the notebooks say only what works."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def name(path):
    return path.name


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=name)
def test_the_examples_run(page, request):
    if re.search(r"--(nnodes|partition|jobid)", "".join(examples(page))):
        request.getfixturevalue("slurm")
    kernel = request.getfixturevalue("new_kernel")
    for code in examples(page):
        (kernel.fail if code.rstrip().endswith("# fails") else kernel.run)(code)
    kernel.run("%nbdist stop")


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_a_notebook_runs_under_nbval(notebook, request):
    if "slurm" in notebook.name:
        request.getfixturevalue("slurm")
    nbval = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-q"]
    ran = subprocess.run(
        [*nbval, "-p", "no:cacheprovider", notebook], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
