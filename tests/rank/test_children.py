import pytest
import torch

DATA = """
import collections, os, nbdist
Sample = collections.namedtuple("Sample", "value rank source pid")
OFFSET = 100

def shifted(number):
    return number + OFFSET + rank

class Base(torch.utils.data.Dataset):
    def __len__(self):
        return 4

class Numbers(Base):
    def __init__(self):
        self.loaded = torch.zeros(4).share_memory_()

    def __getitem__(self, index):
        self.loaded[index] = 1
        who = nbdist.context()
        return Sample(shifted(index), who.rank, who.source, os.getpid())

def start_worker(number):
    global OFFSET
    OFFSET = 200
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_dataloader_workers_run_a_dataset_from_a_cell(cluster, method):
    cluster.run(DATA)
    cluster.run(
        f"""
data = Numbers()
loader = torch.utils.data.DataLoader(
    data, 2, num_workers=1, multiprocessing_context={method!r},
    worker_init_fn=start_worker, collate_fn=lambda samples: samples,
)
samples = [sample for batch in loader for sample in batch]
assert all(type(sample) is Sample and sample.pid != os.getpid() for sample in samples)
assert data.loaded.all() and OFFSET == 100
seen = [sample[:3] for sample in samples]
""",
        ranks=2,
    )
    assert cluster.pull("seen", rank=2) == [(202 + index, 2, "nbdist") for index in range(4)]


def test_a_model_whose_class_is_from_a_cell_can_be_saved_and_loaded(cluster, tmp_path):
    cluster.push(path=tmp_path / "model.pt")
    cluster.run("class Net(torch.nn.Linear): pass\nnet = Net(2, 2)")
    cluster.run("if rank == 0: torch.save(net, path)\ndist.barrier()")
    cluster.run("loaded = torch.load(path, weights_only=False); assert type(loaded) is Net")
    assert torch.equal(cluster.pull("loaded", rank=2).weight, cluster.pull("net", rank=0).weight)


def test_a_scripts_argparse_gets_its_defaults(cluster):
    cluster.run(
        "import argparse\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--epochs', default=3)\n"
        "if __name__ == '__main__': epochs = parser.parse_args().epochs"
    )
    assert cluster.pull("epochs") == [3, 3, 3]


def test_a_child_needs_no_nbdist_to_get_a_cells_function(cluster):
    cluster.run(
        "import io, multiprocessing.reduction\n"
        "def square(x): return x * x\n"
        "multiprocessing.reduction.dump(square, packed := io.BytesIO())\n"
        "assert b'square' in packed.getvalue() and b'nbdist.' not in packed.getvalue()"
    )
