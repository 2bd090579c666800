from pathlib import Path

import nbformat

NOTEBOOK = Path(__file__).parents[3] / "notebooks" / "05-slurm.ipynb"


def test_the_notebook_trains_heals_restarts_and_leaves_no_job(slurm, new_kernel):
    said = []
    for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
        if cell.cell_type == "code":
            fails = "raises-exception" in cell.metadata.get("tags", ())
            said.append((new_kernel.fail if fails else new_kernel.run)(cell.source).text)
    _, started, trained, hung, trained_on, restarted, status, _, stopped = said
    assert "[ranks 0-3] node" in started
    assert "[ranks 4-7] node" in started
    assert "ank 6" in hung
    before, after = (float(text.split("[ranks 0-7] loss ")[1]) for text in (trained, trained_on))
    assert after < before / 10
    assert "same job: True" in restarted
    assert "RUNNING in gpu on node[" in status
    assert "jobs left: 0" in stopped
