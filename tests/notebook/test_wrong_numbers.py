"""The four bugs of the notebook on wrong numbers, each found by its one command."""

from pathlib import Path

import nbformat
import pytest
from live_kernel import Kernel

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "09-wrong-numbers.ipynb"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shown(request, tmp_path_factory):
    """The text of each code cell's output, by the heading above it."""
    sections = {}
    with Kernel(cwd=tmp_path_factory.mktemp("wrong-numbers")) as kernel:
        for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
            if cell.cell_type == "code":
                start = f"%nbdist start --device {request.param} --share-gpus"
                run = kernel.fail if cell.metadata.get("tags") else kernel.run
                outputs.append(run(cell.source.replace("%nbdist start", start)).text)  # noqa: F821
            elif cell.source.startswith("#"):
                outputs = sections[cell.source.splitlines()[0].lstrip("# ")] = []
    return sections
