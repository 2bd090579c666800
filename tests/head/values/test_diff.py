"""`diff`, and the folding of a cell's value, on four real ranks."""

import pytest

import nbdist
from nbdist.head.values.diff import survey
from nbdist.output.fingerprint import Fingerprint, camps
from nbdist.output.folding import fold_bounded, labelled
from nbdist.values.outline import Circle, Outline, Remarks, Tally, Tolerance
from nbdist.values.summary import Summary

SETUP = """
import dataclasses, weakref
import numpy as np
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel as DDP

line = init_device_mesh(device.type, (4,))
grid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("outer", "inner"))

def ones(*shape, **options):
    return torch.ones(*shape, device=device, **options)

def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)).to(device)

def trained(model, seed=rank, make=torch.optim.Adam):
    opt = make(model.parameters(), foreach=False)
    torch.manual_seed(seed)
    model(torch.randn(4, 8).to(device)).pow(3).sum().backward()
    opt.step()
    return model, opt

def nudge(tensor, on, by=0.5):
    if rank == on:
        local = tensor.detach()
        (local.to_local() if isinstance(local, DTensor) else local).view(-1)[-1] += by
"""
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def four(request):
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:
        cluster.run(SETUP)
        yield cluster


def differs(cluster, expression, **options):
    found = cluster.diff(expression, **options)
    assert found.equal is False and not found, found
    return str(found)


def equal(cluster, expression, **options):
    found = cluster.diff(expression, **options)
    assert found.equal is True and found and "differ" not in str(found), found
    return str(found)


def shown(cluster, code):
    return "".join(labelled(row, "") for row in fold_bounded(cluster.run(code).outputs))


def test_it_names_the_ranks_the_entry_the_element_and_the_amount(four):
    four.run("model, opt = trained(DDP(net()))")
    assert equal(four, "model") == "model is equal on ranks 0-3, bit for bit (12 entries)."
    equal(four, "opt, model.state_dict(), torch.optim.lr_scheduler.StepLR(opt, 1)")
    four.run("nudge(model.module[2].bias.grad, 0); nudge(model.module[2].bias.grad, 0)")
    assert "rank 0 differs from ranks 1-3, which agree, in model.2.bias.grad" in differs(
        four, "model"
    )
    equal(four, "model.parameters()")
    four.run("model.module[1].weight.data.fill_(1); nudge(model.module[1].weight, 0)")
    assert differs(four, "model").splitlines() == [
        "model differs between the ranks.",
        "rank 0 differs from ranks 1-3, which agree, first in model.1.weight:",
        "  At [7, 7] it is 1.5 on rank 0 and 1 on ranks 1-3. 1 of 64 values differs, by up to 0.5.",
        "  1 more entry differs: model.2.bias.grad",
    ]
    equal(four, "model", ranks="1-3")
    four.run("nudge(opt.state[model.module[0].bias]['exp_avg'], 2)")
    assert four.diff("opt").first == "opt.state[0.bias]['exp_avg']"


def test_a_name_that_only_one_rank_has_is_no_difference(four):
    four.run("model, opt = trained(DDP(net()))\nif rank == 0: more = nn.ModuleList([net(), model])")
    equal(four, "opt")


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ("{'a': 1, 'b': 2}", "{'a': 1}", "x['b']:\n  It is missing on rank 3"),
        ("[1, 2]", "[1]", "has length 1 on rank 3 and length 2"),
        ("['a']", "['b']", "is 'b' on rank 3 and 'a'"),
        ("'a' * 99", "'a' * 100", "Both are of the type str, with other contents"),
        ("ones(2, 3)", "ones(3, 2)", "shape [3, 2] on rank 3, and [2, 3]"),
        ("ones(2)", "ones(2).half()", "dtype float16 on rank 3, and float32"),
        ("ones(2)", "None", "is None on rank 3, and Tensor(float32[2])"),
        ("np.ones(3)", "np.array([1, 1, 3.0])", "At [2] it is 3 on rank 3"),
        ("np.ma.array([1], mask=[0])", "np.ma.array([1], mask=[1])", "in x.mask"),
        ("torch.tensor(2**62)", "torch.tensor(2**62 + 1)", "They are 1 apart"),
        ("ones(2, dtype=bool)", "~ones(2, dtype=bool)", "it is False on rank 3"),
        ("ones(999, 999).triu()", "ones(999, 999).triu().T", "At [0, 1] it is 0 on rank 3"),
        ("ones(5001).bfloat16()[1:]", "-ones(5001).bfloat16()[1:]", "5,000 of 5,000 values"),
        (
            "dataclasses.make_dataclass('D', 'v')(1.0)",
            "dataclasses.make_dataclass('D', 'v')(1.5)",
            "x.v",
        ),
    ],
)
def test_each_kind_of_difference_is_worded(four, usual, odd, words):
    four.run(f"x = {odd} if rank == 3 else {usual}")
    assert words in differs(four, "x")
    equal(four, "x", ranks="0-2")


def test_order_strides_and_the_sign_of_zero_are_no_differences(four):
    equal(four, "dict(sorted({'a': 1, 'b': {'x', 'y'}}.items(), reverse=rank == 1))")
    equal(four, "ones(99, 99).triu().T if rank else ones(99, 99).tril()")
    equal(four, "ones(9999) if rank else torch.ones(9999)")
    assert "but for the bits of a zero" in equal(four, "ones(3) * (0.0 if rank else -0.0)")


def test_nans_are_named_whether_or_not_all_have_them(four):
    four.run("x = ones(700, 700); x[600, 5] = torch.nan")
    assert "[ranks 0-3] NaN in x." in equal(four, "x")
    four.run("if rank != 1: x[600, 5] = 1")
    text = differs(four, "x", atol=1e9)
    assert "At [600, 5] it is NaN on rank 1" in text and "[rank 1] NaN in x." in text


def test_a_nan_deep_in_a_large_value_is_found_though_the_replicas_take_turns(four):
    four.run("x = [ones(2**23)] * 2 + [ones(2**23)]; x[2][-1] = torch.nan")
    assert "[ranks 0-3] NaN in x[2]." in equal(four, "x")
    assert "[ranks 1-2] NaN in x[2]." in equal(four, "x", ranks="1-2")


def test_a_tolerance_holds_for_every_element(four):
    four.run("x = [ones(600, 600) + rank * 1e-6, 1 + rank * 1e-9]")
    assert "At least 262,144 of 360,000" in differs(four, "x")
    assert "gaps of up to 2.98e-06" in equal(four, "x", rtol=1e-5)
    four.run("nudge(x[0], 0)")  # in the last block, and on the first rank that is held to be right
    text = differs(four, "x", atol=1e-5)
    assert "rank 0 differs from rank 1, in x[0]:\n  At [599, 599]" in text
    assert "ranks 1-3 agree within the tolerance" in text


def test_a_failure_is_shown_beside_the_values(four):
    assert differs(four, "7 // (rank != 2)").splitlines()[:3] == [
        "7 // (rank != 2) fails on rank 2.",
        "[rank 2] ZeroDivisionError: integer division or modulo by zero",
        "[ranks 0-1,3] int(7)",
    ]
    assert "cannot be compared" in differs(four, "[1, object()]")


def test_a_failure_that_leaves_others_in_a_collective_is_named(four):
    with pytest.raises(nbdist.RankError, match=r"(?s)never join.*ZeroDivisionError"):
        four.diff("dist.barrier() if rank else 1 / 0")


def test_it_runs_once_changes_nothing_and_keeps_nothing(four):
    four.run(
        "made, state, numbers = [], torch.get_rng_state(), (n for n in range(3))\n"
        "def make():\n"
        "    made.append(weakref.ref(x := torch.rand(3) + rank))\n"
        "    return x"
    )
    differs(four, "make()")
    differs(four, "numbers")
    four.run("assert [each() for each in made] == [None] and len(list(numbers)) == 3")
    four.run("assert torch.equal(state, torch.get_rng_state())")


def test_shards_are_no_differences_and_replicas_in_a_mesh_are_compared(four):
    four.run("model, opt = trained(fsdp.fully_shard(net(), mesh=line))")
    assert "no values in common to compare" in equal(four, "model")
    equal(four, "opt, model[0].weight.full_tensor()")
    four.run("if rank == 2: model[1].bias.grad = None")
    assert "model.1.bias.grad:\n  It is missing on rank 2" in differs(four, "model")

    four.run("model, opt = trained(fsdp.fully_shard(net(), mesh=grid))")
    assert "ranks 0,2; ranks 1,3" in equal(four, "model")
    four.run("nudge(model[1].weight, 3); loss = model(ones(8)).sum(); gathered = model[1].weight")
    text = differs(four, "model")
    assert "rank 3 differs from rank 1, in model.1.weight:\n  At [3, 7] of the shard" in text
    assert "agree in what they share: ranks 0,2." in text
    four.run("assert model[1].weight is gathered and not isinstance(gathered, DTensor)")
    four.run("loss.backward()")


def test_the_plain_parameters_of_a_tensor_parallel_model_are_compared(four):
    four.run(
        "styles = {'0': parallel.ColwiseParallel(), '1': parallel.RowwiseParallel()}\n"
        "model, opt = trained(parallel.parallelize_module(net(), line, styles), seed=0)"
    )
    equal(four, "model, opt")
    four.run("nudge(model[2].weight, 1)")
    assert four.diff("model").first == "model.2.weight"


def test_what_fsdp2_shards_on_a_slice_of_the_mesh_is_compared_across_the_slices(four):
    four.run(
        "styles = {'0': parallel.ColwiseParallel(), '1': parallel.RowwiseParallel()}\n"
        "model = parallel.parallelize_module(net(), grid['inner'], styles)\n"
        "model, opt = trained(fsdp.fully_shard(model, mesh=grid['outer']), seed=rank // 2)\n"
        "unrelated = DTensor.from_local(ones(2) * rank, grid['outer'], [Shard(0)])"
    )
    equal(four, "model, opt, model.state_dict(), unrelated")
    four.run("w = model[2].weight\nfor x in w, w.grad, opt.state[w]['exp_avg']: nudge(x, 3)")
    for each in ("model", "opt", "model[2]", "w", "w.grad", "model.state_dict()"):
        assert "rank 3 differs from rank 2" in differs(four, each)


def test_placements_and_shapes_must_agree_and_partial_terms_need_not(four):
    assert "Partial" in equal(four, "DTensor.from_local(ones(2) * rank, line, [Partial()])")
    differs(four, "DTensor.from_local(ones(2) * rank, line, [Replicate()])")
    text = differs(four, "DTensor.from_local(ones(2, 2), line, [Shard(int(rank == 1))])")
    assert "placements [Shard(1)] on rank 1, and [Shard(0)]" in text
    text = differs(four, "DTensor.from_local(ones(2 + (rank == 1)), line, [Shard(0)])")
    assert "shape [12] on rank 1, and [8]" in text


def test_ddps_groups_are_compared_each_by_itself(four):
    four.run("model, opt = trained(DDP(net(rank // 2), process_group=grid.get_group('inner')))")
    assert "ranks 0-1; ranks 2-3" in equal(four, "model, opt")
    equal(four, "model.state_dict(), model.module[0].weight.grad")
    four.run("nudge(model.module[0].bias, 3)")
    assert "rank 3 differs from rank 2" in differs(four, "model")


def test_running_statistics_are_said_to_be_each_ranks_own(four):
    four.run("model, opt = trained(DDP(nn.BatchNorm1d(8).to(device)))")
    assert "until DDP's next forward pass: model.running_mean and 1 more" in equal(four, "model")
    equal(four, "model.module, model.state_dict()")
    differs(four, "model.module.running_mean")
    assert "differ" not in shown(four, "model")
    four.run("with torch.no_grad(): model.eval()(ones(2, 8))")
    assert "Not compared" not in equal(four, "model")
    for code in ("pass", "model = DDP(nn.BatchNorm1d(8).to(device))"):
        four.run(f"{code}\nnudge(model.module.running_var, 1)")
        assert four.diff("model").first == "model.running_var"
    four.run("model, opt = trained(nn.BatchNorm1d(8).to(device))")
    assert "running statistics" in differs(four, "dict(model.named_buffers())")


def test_a_replica_that_was_moved_to_the_cpu_has_the_same_bits(four):
    text = equal(four, "(torch.arange(2**20 + 5.0) / 4).to(device if rank else 'cpu')")
    assert "bit for bit" in text


def test_what_a_configuration_holds_is_compared(four):
    four.run("import functools, re")
    equal(four, "functools.partial(max, 1), re.compile('a'), np.add, net().forward")
    assert four.diff("functools.partial(max, key=rank)").first.endswith(".keywords['key']")


def test_fsdp1_and_zero_keep_shards(four):
    four.run(
        "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
        "model, opt = trained(DDP(net()), make=lambda p, **_: Zero(p, torch.optim.Adam))"
    )
    assert "Shards have no replica" in equal(four, "opt")
    four.run(
        "hybrid = {'sharding_strategy': fsdp.ShardingStrategy.HYBRID_SHARD, 'device_mesh': grid}\n"
        "model, opt = trained(fsdp.FullyShardedDataParallel(net(), device_id=device, **hybrid))"
    )
    assert "ranks 0,2; ranks 1,3" in equal(four, "model, opt")
    assert "print alike" not in shown(four, "opt")
    four.run("nudge(next(model.parameters()), 3)")
    assert "rank 3 differs from rank 1, in model.2.bias" in differs(four, "model")


@pytest.mark.parametrize(
    "value",
    [
        "torch.tensor(1.00002 if rank == 1 else 1.00001)",
        "{'a': [torch.ones(2) / 3 + (rank == 1) * 1e-6]}",
        "np.ones(2) + (rank == 1) * 1e-12",
        "[0] * 20_000 + [rank == 1]",
        "net(rank == 1)",
        "torch.distributions.Normal(torch.ones(2) + (rank == 1), 1)",
        "display(torch.ones(2) / 3 + (rank == 1) * 1e-6)",
    ],
)
def test_values_that_only_print_alike_are_not_folded(four, value):
    text = shown(four, value)
    assert "[ranks 0,2-3] " in text and "[rank 1] " in text
    assert text.endswith(
        "[ranks 0-3] The values print alike but differ. %nbdist diff says where.\n"
    )


def test_a_hidden_nan_is_named(four):
    text = shown(four, "x = ones(3000).cpu()\nif rank == 1: x[1500] = torch.nan\nx")
    assert "differ, with NaN on rank 1." in text
    assert "with NaN on rank 1." in shown(four, "x.tolist()")


def test_among_many_values_the_usual_one_and_a_nan_are_shown():
    odd = {rank: Fingerprint(((0, rank + 1),), has_nan=rank == 9) for rank in range(10)}
    kept, _ = camps(odd | dict.fromkeys(range(10, 64), Fingerprint(((0, 0),))))
    assert kept[-2:] == [[9], [*range(10, 64)]]


def test_a_value_that_would_take_long_to_read_is_left_alone(four, tmp_path):
    with open(tmp_path / "tokens", "wb") as file:
        file.truncate(2**29)
    mapped = f"np.memmap('{tmp_path}/tokens', mode='r')"
    for value in (mapped, "np.broadcast_to(1.0, 2**29)", "torch.ones(1).expand(2**30)"):
        assert "too large to be compared" in shown(four, value)
    assert "too large" not in shown(four, "torch.empty(2**40, device='meta')")


def test_what_agrees_or_is_sharded_or_opaque_is_folded(four):
    four.run(
        "class Odd(dict):\n"
        "    def items(self): raise ValueError\n"
        "    def __repr__(self): return 'odd'"
    )
    for value in ("torch.ones(3000)", "Odd()", "torch.ones(2, device='meta')", "len"):
        assert shown(four, value).count("[rank") == 1
    assert "differ" not in shown(four, "torch.manual_seed(rank)")
    for mesh in ("line", "grid"):
        lines = shown(four, f"fsdp.fully_shard(net(), mesh={mesh})").splitlines()
        assert all(each.startswith("[ranks 0-3]") and "differ" not in each for each in lines)
    assert "differ" not in shown(
        four, "DTensor.from_local(ones(1) + rank * 1e-6, line, [Shard(0)])"
    )


def test_pipeline_stages_are_compared_only_with_their_own_replicas(four):
    four.run(
        "from torch.distributed.pipelining import PipelineStage\n"
        "model, opt = trained(net(rank % 2), seed=0)\n"
        "stage = PipelineStage(model, rank % 2, 2, device, group=grid.get_group('inner'))"
    )
    assert "ranks 0,2; ranks 1,3" in equal(four, "[model, opt]")
    assert "pipeline stages have no replica" in equal(four, "model", ranks="0-1")
    assert "differ" not in shown(four, "model")
    four.run("nudge(model[0].weight, 2)")
    assert "rank 2 differs from rank 0" in differs(four, "model")


def test_of_a_thousand_ranks_only_those_that_stand_apart_are_asked_further():
    def outline(rank):
        replicas = Circle(tuple(range(rank % 8, 1024, 8)))
        tally = Tally(checksum=-1 if rank in (3, 515) else rank % 8, values=1)
        return Outline({replicas: tally}, Summary("Linear"), *[Remarks()] * 4, True)

    _, _, (camp,) = survey("model", Tolerance(), {rank: outline(rank) for rank in range(1024)})
    assert camp.ranks == (3, 515) and len(camp.reference) == 126
