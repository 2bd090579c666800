"""The manual and the notebooks say only what works."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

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
def test_a_notebook_runs_under_nbval(notebook):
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
