"""The error that began it all is shown, with the line that raised it, on gloo and on NCCL."""

import pytest
from hanging import HEALED, assert_sums_are_right, failure

import nbdist

RAISE = "if rank == 0: raise ValueError('the root')"
HANDLING = "Rank 0 raised ValueError (line 2), and has not finished handling it."

# Each with what the verdict says of the error.
BURIED = {
    "finally": (
        f"try:\n  {RAISE}\n  dist.all_reduce(x); x.tolist()\nfinally:\n  dist.barrier()",
        HANDLING,
    ),
    "except": (
        f"try:\n  {RAISE}\nexcept ValueError:\n  dist.barrier()\n  raise",
        HANDLING,
    ),
    "__exit__": (
        "def work():\n"
        f"  {RAISE}\n"
        "  dist.all_reduce(x); x.tolist()\n"
        "class Together:\n"
        "  def __enter__(self): pass\n"
        "  def __exit__(self, *error): dist.barrier()\n"
        "with Together(): work()",
        HANDLING,
    ),
    "a clean-up that raises another": (
        f"try:\n  {RAISE}\nexcept ValueError as e:\n  raise KeyError from e\ndist.barrier()",
        "it raised KeyError (line 4) after ValueError (line 2).",
    ),
    "a finally that awaits": (
        f"try:\n  {RAISE}\nfinally:\n"
        "  if rank == 0: await __import__('asyncio').to_thread(dist.barrier)",
        HANDLING,
    ),
    "a thread": (
        f"def work():\n  {RAISE}\n  dist.barrier()\n"
        "import threading\n"
        "thread = threading.Thread(target=work, name='worker'); thread.start(); thread.join()",
        "On rank 0, thread worker raised ValueError (line 2).",
    ),
    "a job whose result nobody asks for": (
        f"def work():\n  {RAISE}\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(1, 'pool') as pool: pool.submit(work)\n"
        "if rank: dist.barrier()",
        "On rank 0, thread pool_0 raised ValueError (line 2).",
    ),
    "a DataLoader's worker": (
        f"def collate(batch):\n  {RAISE}\n"
        "list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=collate))\n"
        "dist.barrier()",
        "it raised ValueError (line 2).",
    ),
}


def error_of(cluster, code, **options):
    with pytest.raises(nbdist.RankError) as caught:
        cluster.run(code, **{"timeout": 99, **options})
    return caught.value


@pytest.mark.parametrize("code, verdict", BURIED.values(), ids=BURIED)
def test_the_root_error_is_shown_with_its_line(ranks, code, verdict):
    error = error_of(ranks, code)
    assert verdict in str(error) and "will never" in str(error)
    assert "ValueError: the root" in str(error)
    assert RAISE in error.report
    assert error.ranks == (0,)
    assert_sums_are_right(ranks)


def test_an_error_whose_clean_up_never_ends_is_shown_at_a_timeout(ranks):
    code = f"try:\n  {RAISE}\nfinally:\n  time.sleep(999 * (rank == 0))\ndist.barrier()"
    report = error_of(ranks, code, timeout=2).report
    assert report.index("ValueError: the root") < report.index("Timed out")


def test_an_error_that_has_been_dealt_with_is_not_blamed(ranks):
    code = f"try:\n  {RAISE}\nexcept ValueError: pass\nif rank == 0: dist.barrier()"
    assert "ValueError" not in error_of(ranks, code).report


def test_the_peers_lost_connections_do_not_bury_it(gloo):
    code = (
        "group = dist.new_group()\n"
        "try:\n"
        "    if rank == 2: raise ValueError('the root')\n"
        "    dist.all_reduce(x, group=group)\n"
        "finally:\n"
        "    if rank == 2: dist.destroy_process_group(group); del group\n"
    )
    error = error_of(gloo, code)
    assert str(error).startswith("[rank 2] ValueError: the root\n")
    assert "failed on a lost connection (line 4)." in str(error)
    assert error.report.count("Traceback") == 1


def test_an_error_is_shown_although_its_clean_up_meets_a_dead_rank(gloo):
    code = (
        f"try:\n  {RAISE}\n  dist.recv(x, 0); os._exit(1)\n"
        "finally:\n  dist.send(x, 1); dist.barrier()"
    )
    message = failure(gloo, code)
    assert "ValueError: the root" in message and "Rank 1 was replaced" in message


def test_library_frames_are_folded_and_the_verdict_gives_the_line_of_the_raise(ranks):
    ranks.run(
        "class Layer(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return torch.nn.Linear(4 - (rank == 0), 1, device=device)(x)\n"
        "model = torch.nn.Sequential(torch.nn.Sequential(Layer()))"
    )
    error = error_of(ranks, "model(x)\ndist.barrier()")
    assert "it raised RuntimeError (line 3 of cell " in str(error)
    lines = error.failures[0].traceback.splitlines()
    assert "  inside 8 library frames, then" in lines
    files = [line for line in lines if line.startswith("  File")]
    assert len(files) == 4 and "linear.py" in files[-1]
    assert error.failures[0].line == 1


LIGHTNING = """\
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, index):
        if (rank, index) == (0, 1): raise ValueError("the root")
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=world_size, max_epochs=1, barebones=True
)"""


def test_an_error_deep_in_lightning_takes_a_few_lines(gloo):
    gloo.run(LIGHTNING)
    error = error_of(gloo, "trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(9, 1)))")
    assert "raised ValueError (line 8 of cell 2, in training_step)" in str(error)
    assert len(error.failures[0].traceback.splitlines()) < 12


def test_a_deleted_working_folder_hides_no_error_and_no_hang(cluster, tmp_path):
    (tmp_path / "mine.py").write_text("def call(function): function()")
    cluster.run(
        f"import os, sys, tempfile; sys.path += ['..', {str(tmp_path)!r}]; import mine\n"
        "with tempfile.TemporaryDirectory() as folder: os.chdir(folder)"
    )
    message = failure(cluster, "mine.call(dist.barrier if rank else lambda: 1 / 0)", timeout=30)
    assert "will never join: it raised ZeroDivisionError" in message


def test_a_stopped_rank_that_cannot_report_is_healed_all_the_same(cluster):
    cluster.run("from nbdist.rank.hangs import probe")
    code = "if rank == 0: probe._count = None; dist.all_reduce(torch.ones(1), async_op=True)\n"
    assert HEALED in failure(cluster, code + "import time; time.sleep(999)", timeout=1)
