import subprocess
import sys
from pathlib import Path

import pytest

import nbdist

MODELS = Path(__file__).with_name("models.py").read_text()
WAYS = [
    "ddp",
    "ddp in pairs",
    "fsdp1",
    "fsdp1 with original parameters",
    "fsdp2",
    "fsdp2 in bfloat16",
    "hsdp",
    "tp",
    "tp with a split head",
    "tp with checkpoints",
    "sequence parallel",
    "fsdp2 over tp",
    "by hand",
    "compiled",
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request):
    preload = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=preload) as cluster:
        cluster.run(MODELS)
        yield cluster


def found(ranks, code):
    """The comparison in `result`, which must be the same on all ranks."""
    ranks.run(f"model, reference = pair()\n{code}")
    first, *others = ranks.pull("result")
    assert others == [first] * 3
    return first


@pytest.mark.parametrize("way", WAYS)
def test_a_correct_model_agrees(ranks, way):
    code = f"build, seed = WAYS[{way!r}]\n"
    result = found(ranks, code + "result = nbdist.compare(build(model), reference, tokens(seed))")
    assert (result.equal, result.first, bool(result)) == (True, None, True), result
    assert "and the gradients of 17 parameters" in str(result)
    assert "Not compared" not in str(result)


BUGS = {
    "a forgotten all_reduce": (
        "tensor_parallel(model, down=RowwiseParallel(output_layouts=dist.tensor.Partial()))",
        "blocks.1.mlp.down",
        ["its output differs on ranks 0-3", "sum over ranks 0-3 agrees"],
    ),
    "one rank's wrong shard": (
        "tensor_parallel(model)\n"
        "if rank == 2:\n"
        "    model.blocks[1].mlp.up.weight.detach().to_local().copy_("
        "reference.blocks[1].mlp.up.weight.detach()[:4])",
        "blocks.1.mlp.up",
        ["parameter blocks.1.mlp.up.weight differs on rank 2"],
    ),
    "a shard that is changed on its way out": (
        "tensor_parallel(model)\n"
        "model.blocks[0].mlp.up.register_forward_hook(lambda m, i, o: o * (1 + (rank == 3) / 100))",
        "blocks.0.mlp.up",
        ["its output differs on rank 3"],
    ),
    "a NaN on one rank": (
        "model.blocks[0].norm.register_forward_hook(lambda m, i, o: o / (rank != 1) * 0 + o)",
        "blocks.0.norm",
        ["rank 1 has NaN"],
    ),
    "a fault between modules": (
        "model.blocks[1].forward = lambda x, b=model.blocks[1]: x + b.mlp(b.norm(x) * 2)",
        "blocks.1.mlp.up",
        ["input that it is given differs already"],
    ),
    "by hand, no all_reduce": ("by_hand(model, forward=False)", "blocks.1.mlp.down", ["missing."]),
    "by hand, none in backward": (
        "by_hand(model, backward=False)",
        "blocks.1.mlp.up",
        ["gives back for its input", "missing in the backward pass"],
    ),
    "by hand, one shard twice": (
        "by_hand(model, shard=[0, 0, 2, 3][rank])",
        "blocks.1.mlp.up",
        ["none holds [4:8, 0:8]"],
    ),
    "by hand, one rank's shard is spoilt": (
        "by_hand(model).blocks[1].mlp.up.weight.data[0] += rank == 2",
        "blocks.1.mlp.up",
        ["parameter blocks.1.mlp.up.weight differs on rank 2."],
    ),
    "by hand, the neighbour's shard": (
        "up = HandMLP(model.blocks[1].mlp, (rank + 1) % 4).up\n"
        "by_hand(model).blocks[1].mlp.up = up",
        "blocks.1.mlp.up",
        ["not in the order of the ranks: rank 0 holds [4:8, 0:8]"],
    ),
    "a cut graph": (
        "model.blocks[1].mlp.act.forward = lambda x: x.relu().detach()",
        "blocks.1.mlp.act",
        ["It gives back none"],
    ),
    "an output with no graph": (
        "model.head.register_forward_hook(lambda m, i, o: o.detach())",
        "head",
        ["the gradient of head.weight differs"],
    ),
    "none in backward, between tied weights": (
        "for each in model, reference: each.head.weight = each.embed.weight\n"
        "by_hand(model, backward=False)",
        "blocks.1.mlp.up",
        ["missing in the backward pass"],
    ),
    "a gradient that is scaled, before a change in place": (
        "model.blocks[1].mlp.act.inplace = True\n"
        "model.embed.weight.register_hook(lambda gradient: gradient * 2)",
        "embed",
        ["the gradient of embed.weight differs"],
    ),
    "a gradient that is scaled": (
        "model.blocks[0].norm.weight.register_hook(lambda gradient: gradient * 1.1)",
        "blocks.0.norm",
        ["the gradient of blocks.0.norm.weight differs"],
    ),
    "a frozen parameter": (
        "model.attention.out_proj.weight.requires_grad_(False)",
        "attention",
        ["the gradient of attention.out_proj.weight differs", "Frozen, but not in the reference"],
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_found_in_its_module(ranks, bug):
    plant, module, words = BUGS[bug]
    result = found(ranks, f"{plant}\nresult = nbdist.compare(model, reference, tokens(), scale=2)")
    assert (result.equal, result.first, bool(result)) == (False, module, False), result
    assert [each for each in words if each not in str(result)] == [], result


def test_shards_in_another_order_agree_if_the_results_do(ranks):
    code = "result = nbdist.compare(by_hand(model, shard=3 - rank), reference, tokens())"
    assert found(ranks, code).equal


def test_the_reference_gets_its_inputs_in_its_own_dtype(ranks):
    code = "x = torch.randn(3, 8, device=device)\n"
    code += "result = nbdist.compare(model.head, reference.head.double(), x)"
    assert found(ranks, code).equal


def test_a_forward_pass_may_change_weights_and_take_a_group(ranks):
    code = """
for each in model, reference:
    each.embed.max_norm = 1.0
    each.register_forward_pre_hook(lambda _, given: given[:1])
result = nbdist.compare(model, reference, tokens(), dist.group.WORLD)
assert model.embed.weight.equal(pair()[0].embed.weight)
"""
    assert found(ranks, code).equal


def test_a_nan_in_both_models_is_named(ranks):
    code = "result = nbdist.compare(model, reference, tokens(), scale=float('nan'))"
    assert "Both models give NaN" in str(found(ranks, code))


def test_gradients_that_are_not_reduced_depart(ranks):
    code = """
model = DistributedDataParallel(model)
with model.no_sync():
    result = nbdist.compare(model, reference, tokens(rank))
"""
    assert found(ranks, code).first == "head"
    plain = found(ranks, "result = nbdist.compare(model, reference, tokens(rank))")
    assert plain.equal
    assert "nothing has averaged these gradients" in str(plain)


def test_tensor_parallel_ranks_with_other_inputs_are_told(ranks):
    code = "result = nbdist.compare(tensor_parallel(model), reference, tokens(rank))"
    assert "inputs are not the same on ranks 0-3" in str(found(ranks, code))


def test_shapes_that_cannot_be_matched_are_named(ranks):
    code = """
model.blocks[0].mlp.act.register_forward_hook(lambda m, i, o: o.flatten(0, 1))
model.blocks[0].mlp.down.register_forward_hook(lambda m, i, o: o.view(3, 4, 8))
result = nbdist.compare(model, reference, tokens())
"""
    result = found(ranks, code)
    assert result.equal
    assert "cannot be matched: blocks.0.mlp.act ([12, 16] against [3, 4, 16])." in str(result)
    code = "model.head.register_forward_hook(lambda m, i, o: o.flatten())\n"
    result = found(ranks, code + "result = nbdist.compare(model, reference, tokens())")
    assert (result.equal, result.first) == (False, None)
    assert "own output could not be compared" in str(result)


def test_dropout_is_switched_off_and_tolerances_are_heeded(ranks):
    code = """
model, reference = pair(dropout=0.5)
result = nbdist.compare(sharded(model), reference.cpu(), tokens(rank))
assert all(each.training for each in (*model.modules(), *reference.modules()))
"""
    result = found(ranks, code)
    assert result.equal
    assert "eval mode" in str(result)
    code = "model.head.register_forward_hook(lambda m, i, o: o * 1.001)\n"
    code += "result = nbdist.compare(model, reference, tokens(), backward=False, {})"
    verdicts = [found(ranks, code.format(each)).equal for each in ("", "rtol=1e-2", "atol=1e-2")]
    assert verdicts == [False, True, True]


@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp1 with original parameters", "fsdp2 over tp"])
def test_training_goes_on_as_if_nothing_was_compared(ranks, way):
    ranks.run(f"""
def train(compares):
    (model, reference), (build, seed) = pair(dropout=0.1), WAYS[{way!r}]
    for each in (model, reference):
        each.head = nn.Sequential(nn.BatchNorm1d(4, device=device), copy.deepcopy(each.head))
    model, seen = build(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        (loss := model(tokens(seed))["logits"].square().mean()).backward()
        if compares and step:  # with the step's gradients in place
            nbdist.compare(model, reference, tokens(seed + 9))
        optimizer.step()
        seen += [loss.item(), *(each.tolist() for each in model.buffers())]
    assert all(each.grad is None for each in reference.parameters())
    return seen
assert train(True) == train(False)
""")


def test_a_failed_cells_gradients_do_not_come_back(ranks):
    with pytest.raises(nbdist.RankError):
        ranks.run("model, reference = pair()\nmodel(tokens())['logits'].sum().backward()\n1 / 0")
    ranks.run("""
nbdist.compare(model, reference, tokens())
for each in (model, reference):
    each(tokens())["logits"].sum().backward()
assert torch.equal(model.head.bias.grad, reference.head.bias.grad)
""")


STEPS_IN_BACKWARD = """
optimizer = torch.optim.SGD([model.head.bias], lr=1)
model.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
nbdist.compare(model, reference, tokens())
"""


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("nbdist.compare(model, tokens())", "the reference one is of type Tensor"),
        ("nbdist.compare(reference, tensor_parallel(model), tokens())", "must be a plain model"),
        ("nbdist.compare(model, reference.to('meta'), tokens())", "no values yet"),
        ("nbdist.compare(model, reference, tokens(), rtol=-1)", "rtol takes a number"),
        ("nbdist.compare(model, reference, tokens(), atol=torch.inf)", "atol takes a number"),
        ("nbdist.compare(*[nn.Linear(2, rank + 1)] * 2, torch.ones(2))", "Pass group="),
        (STEPS_IN_BACKWARD, "Pass backward=False"),
    ],
)
def test_what_cannot_be_compared_is_refused(ranks, code, words):
    with pytest.raises(nbdist.RankError, match=words):
        ranks.run(f"model, reference = pair()\n{code}")
    ranks.run("assert reference.head.bias.is_meta or model.head.bias.equal(reference.head.bias)")


def test_a_group_compares_by_itself(ranks):
    code = """
model, reference = pair()
parallel = tensor_parallel(model, grid["tp"])
result = nbdist.compare(parallel, reference, tokens(), group=grid.get_group("tp"))
"""
    ranks.run(code, ranks=[2, 3])
    assert str(ranks.pull("result", rank=2)).startswith("The models agree on ranks 2-3,")


def test_it_works_without_a_cluster_and_is_named_without_torch():
    code = """
import sys
from nbdist import *
assert "torch" not in sys.modules
import copy, torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True))
x = torch.ones(3, 2, requires_grad=True)
assert compare(copy.deepcopy(model), model, x).equal and x.grad is None
model.register_forward_pre_hook(lambda _, given: given[:1])
assert compare(copy.deepcopy(model), model, x, [0] * 200_001, torch.nn.Linear(1, 1)).equal
"""
    subprocess.run([sys.executable, "-c", code], check=True)
