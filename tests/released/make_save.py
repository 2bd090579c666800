"""Adds a save in the current format to `saves/`, for every later version to load.

python tests/released/make_save.py
"""

from pathlib import Path

import nbdist
from nbdist.saves.manifest import FORMAT

SAVES = Path(__file__).parent / "saves"

# The tests run these too, so a later format may only add cells.
BUILD = """
from torch.distributed.fsdp import fully_shard

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 3, bias=False)
        self.weight.data = torch.arange(6.0).view(3, 2)

model, sharded = torch.nn.parallel.DistributedDataParallel(Net()), fully_shard(Net())
opt = torch.optim.SGD([*model.parameters(), *sharded.parameters()], 1, 0.5, foreach=False)
sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
"""
STEP = """
def step():
    (model(torch.ones(2)) + sharded(torch.ones(2))).sum().backward()
    opt.step(), sched.step(), opt.zero_grad()

step()
epoch, table, own = 7, torch.arange(4), torch.tensor(rank)
torch.manual_seed(rank);
"""
# A save notes the user's folders on sys.path, and these are nobody's business.
FORGET = "__import__('sys').path[:] = [e for e in __import__('sys').path if '/lib/python' in e]"


def main():
    if (folder := SAVES / f"format-{FORMAT}").exists():
        raise SystemExit(f"{folder} is there already, and must stay as it is.")
    with nbdist.start(nproc=2, device="cpu") as cluster:
        for cell in (BUILD, STEP, FORGET):
            cluster.run(cell)
        print(cluster.save(folder))


if __name__ == "__main__":
    main()
