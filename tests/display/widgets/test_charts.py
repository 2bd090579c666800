"""The view of `p2p` in JupyterLab: live, and reopened without trust."""

import nbformat
import pytest
from made_up_timings import p2p

pytestmark = pytest.mark.browser

expect = pytest.importorskip("playwright.sync_api").expect


def test_menus_choose_the_heatmap_and_a_cell_shows_its_samples(jupyter):
    p2p().save(jupyter.folder / "run.json")
    with jupyter.notebook(color_scheme="dark") as notebook:
        output = notebook.run("import nbdist; nbdist.load_timings('run.json')")
        title, word = (output.locator(f"[data-{name}]") for name in ("title='0'", "word='0 0 1 0'"))
        expect(title).to_have_text("Bandwidth at 16 MiB over gloo")
        expect(word).to_have_text("2.00")
        for menu, choice in (("measure", "First call"), ("size", "40 kB"), ("backend", "nccl")):
            output.get_by_label(menu).first.select_option(label=choice)
        expect(title).to_have_text("First call at 40 kB over nccl")
        expect(word).to_have_text("1.30")
        output.locator("[data-cell='0 0 1']").hover()
        expect(output.get_by_role("tooltip")).to_contain_text("0 → 1: NVLink")
        expect(output.get_by_role("tooltip")).to_contain_text("40 kB over nccl")
        expect(output.get_by_role("tooltip")).to_contain_text("47 of 140 samples")
        expect(output.locator("rect.ground")).to_have_css("fill", "rgb(20, 23, 27)")
        assert notebook.foreign == []


def test_a_saved_notebook_that_is_not_trusted_shows_the_picture_and_the_table(jupyter):
    saved = nbformat.v4.new_output("display_data", p2p().bundle())
    about = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell("%nbdist p2p", outputs=[saved])]
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=about), jupyter.folder / "a.ipynb"
    )
    with jupyter.notebook("a") as notebook:
        output = notebook.page.locator(".jp-OutputArea")
        expect(output.get_by_role("cell", name="NVLink").first).to_be_visible()
        expect(output.locator("img")).to_have_js_property("naturalWidth", 864)
        expect(output).not_to_contain_text("querySelector")
