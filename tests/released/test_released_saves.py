"""A save of every format still loads."""

import sys
from importlib.metadata import version

import pytest
from make_save import BUILD, SAVES
from releases import read_json

FORMATS = sorted(SAVES.iterdir())
every_format = pytest.mark.parametrize("save", FORMATS, ids=lambda folder: folder.name)

# With gradients of one, the first step has taken 1 from each weight, and the second takes 0.75.
NEXT_STEP = """
assert epoch == 7 and table.tolist() == [0, 1, 2, 3] and sched.last_epoch == 1
(model(torch.ones(2)) + sharded(torch.ones(2))).sum().backward(); opt.step()
for weight in (model.module.weight, sharded.weight.full_tensor()):
    torch.testing.assert_close(weight, torch.arange(6.0).view(3, 2) - 1.75)
"""


@every_format
def test_it_fills_the_models_of_another_number_of_ranks(cluster, save):
    cluster.run(BUILD)
    assert "Filled in place: model, opt, sched and sharded." in cluster.load(save)
    cluster.run(NEXT_STEP)


@every_format
def test_it_is_rebuilt_on_its_own_torch_and_python_and_says_what_to_run_on_others(cluster, save):
    made_on = read_json(next(save.glob("*/manifest.json")))["platform"]
    here = version("torch").partition("+")[0], ".".join(map(str, sys.version_info[:2]))
    cluster.restart(nproc=2)
    report = cluster.load(save)
    if here == (made_on["torch"], made_on["python"]):
        cluster.run("assert torch.initial_seed() == rank and isinstance(model.module, Net)")
    else:
        assert "Missing: " in report
        cluster.run(BUILD)
        cluster.load(save)
    cluster.run(f"assert own == rank\n{NEXT_STEP}")
