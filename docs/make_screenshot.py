"""Takes the README's screenshot from a real JupyterLab: python docs/make_screenshot.py

It needs the test extra and chromium. --dark, --width and --output give other views to check.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from browsers import Jupyter, expect  # noqa: E402

CELL = """\
%%distributed
model = torch.nn.Linear(512, 512, bias=False)
print(f"{model.weight.numel():,} parameters on {device}")
for step in range(3):
    model(load_batch(step)).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    print(f"step {step} done")"""

# Rank 5 gets a slow batch, so that the others wait for it.
SETUP = """\
%%distributed
import time, tqdm
def load_batch(step):
    if (rank, step) == (5, 2):
        for _ in tqdm.trange(1000, desc="reading shard 5", ncols=72):
            until = time.monotonic() + 0.1
            while time.monotonic() < until: pass
    return torch.randn(64, 512)"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1100)
    parser.add_argument("--output", type=Path, default=DOCS / "screenshot.png")
    options = parser.parse_args()
    window = {
        "viewport": {"width": options.width, "height": 1600},
        "color_scheme": "dark" if options.dark else "light",
        "device_scale_factor": 1.5,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        Jupyter(folder) as jupyter,
        jupyter.notebook("training", **window) as notebook,
    ):
        notebook.run("%load_ext nbdist\n%nbdist start --nproc 8 --device cpu")
        notebook.run(SETUP)
        panel = notebook.begin("%nbdist panel")
        expect(panel.locator("tbody tr")).to_have_count(8)
        cell = notebook.begin(CELL)
        expect(cell).to_contain_text(re.compile(r"shard 5: +[2-9]\d%"))
        notebook.page.add_style_tag(content=".jp-cell-toolbar { display: none }")
        top, bottom = panel.bounding_box(), cell.bounding_box()
        area = {**top, "height": bottom["y"] + bottom["height"] - top["y"] + 4}
        waiting = notebook.page.get_by_text("waiting in all_reduce").filter(visible=True)
        while True:  # on a busy machine, a rank that answers late counts as running for a moment
            expect(waiting).to_have_count(2 * 7)
            notebook.page.screenshot(path=options.output, clip=area)
            if waiting.count() == 2 * 7:
                break


if __name__ == "__main__":
    main()
