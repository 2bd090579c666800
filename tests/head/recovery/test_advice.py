"""Advice can be followed blindly, and no command overwrites what has no replica."""

import os
import re
import shlex
import signal

import pytest
from hanging import PRELOAD, READY, TRAINING, failure, pids
from live_kernel import wait_until

import nbdist
from nbdist.commands.registry import COMMANDS
from nbdist.options.parser import read_arguments

HELPERS = """
def linear(seed):
    torch.manual_seed(seed)
    net = torch.nn.Linear(16, 4).to(device)
    return net, torch.optim.SGD(net.parameters(), lr=0.1)

def backward(net, step=0, reduce=False, group=None):
    net.zero_grad()
    loss_of(net, step).backward()
    for each in net.parameters() if reduce else ():
        dist.all_reduce(each.grad, group=group)

def own(net):
    parts = (p.to_local() if hasattr(p, "to_local") else p for p in net.parameters())
    return torch.cat([part.detach().flatten() for part in parts]).tolist()
"""

PAIRS = "group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]\n"
DDP_PAIRS = (
    PAIRS + "net = linear(rank // 2)[0]; model = DDP(net, process_group=group)\n"
    "opt = torch.optim.Adam(model.parameters()); train(model, opt, range(2))\n"
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def warm_four(request):
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:
        yield cluster


@pytest.fixture
def four(warm_four, request):
    """GPUs take seconds to start, so their ranks are new only if the test looks at who was."""
    if warm_four.status().ranks[0].device == "cpu" or "refill" in request.node.name:
        warm_four.restart()
    warm_four.run(READY + TRAINING + HELPERS)
    return warm_four


def advice_in(message):
    return re.findall(r"(?m)^\s*%nbdist ((?:sync|refill).*)$", message)


def follow(cluster, message):
    """Run each line of advice as printed. Gives their reports."""
    import nbdist.commands.variables  # noqa: F401

    reports = []
    for name, *argv in map(shlex.split, advice_in(message)):
        [command] = [each for each in COMMANDS if each.name == name]
        given, words = read_arguments(argv, command.options, command.words)
        reports.append(getattr(cluster, name)(*words, **given))
    assert reports, message
    return "\n".join(reports)


def values(cluster, name="model"):
    cluster.run(f"seen = own({name})")
    return cluster.pull("seen")


def fail(cluster, code):
    """After a collective, as in training."""
    return failure(cluster, f"dist.all_reduce(x); x.tolist()\n{code}")


def assert_nothing_differs(cluster):
    assert "differ" not in fail(cluster, "1 / 0")


def kill(cluster, rank):
    return failure(cluster, f"if rank == {rank}: os._exit(1)")


# Who are replicas


@pytest.mark.parametrize("seed", ["rank", "0"], ids=["own seeds", "one seed"])
def test_each_ranks_own_shard_gets_its_steps_told_and_no_advice(four, seed):
    four.run(f"shard, opt = linear({seed})")
    message = fail(four, "backward(shard)\nassert rank != 1\nopt.step()")
    assert "different optimizer steps of shard and opt" in message
    assert "1 step on ranks 0,2-3, 0 steps on rank 1" in message
    assert "%nbdist" not in message and "replicas differ" not in message
    assert_nothing_differs(four)


def test_the_steps_of_torchs_own_stages_are_told_once(four):
    four.run(
        "from torch.distributed.pipelining import PipelineStage\n"
        "net, opt = linear(rank); stage = PipelineStage(net, rank, 4, device)"
    )
    message = fail(four, "backward(net)\nassert rank != 1\nopt.step()")
    assert message.count("optimizer steps") == 1 and not advice_in(message)
    four.run("import gc; del net, opt, stage; gc.collect()")


@pytest.mark.parametrize("when", ["in that cell", "in an earlier cell", "and trained earlier"])
def test_modules_reduced_by_hand_are_replicas_within_their_groups(four, when):
    build = PAIRS + "model, opt = linear(0)\n"
    step = "backward(model, 1, True, group); opt.step()\n"
    earlier, now = {
        "in that cell": ("pass", build + step),
        "in an earlier cell": (build, ""),
        "and trained earlier": (build + step, ""),
    }[when]
    four.run(earlier)
    message = fail(four, now + "backward(model, 2, True, group)\nassert rank % 3\nopt.step()")
    assert advice_in(message) == ["sync model --rank 1 --into 0", "sync model --rank 2 --into 3"]
    before = values(four)
    follow(four, message)
    assert values(four) == [before[1], before[1], before[2], before[2]]


def test_ranks_that_each_load_their_own_values_get_no_command(four):
    four.run("model, opt = linear(0)")
    message = fail(four, "model.load_state_dict(linear(rank + 1)[0].state_dict()); 1 / 0")
    assert "was equal before this cell and is not now" in message and not advice_in(message)


def test_each_ddp_group_gets_a_source_of_its_own(four):
    four.run(DDP_PAIRS)
    message = fail(four, "backward(model)\nassert rank % 3\nopt.step()")
    assert advice_in(message) == ["sync model opt --rank 1", "sync model opt --rank 2"]
    before = values(four)
    assert "Overwritten on rank 0: model, opt." in follow(four, message)
    assert values(four) == [before[1], before[1], before[2], before[2]]
    assert_nothing_differs(four)


def test_stages_are_brought_to_a_step_that_all_of_them_have(four):
    four.run(DDP_PAIRS)
    message = fail(four, "backward(model)\nassert rank == 0\nopt.step()")
    assert advice_in(message) == ["sync model opt --rank 1"]


def test_parameters_that_ddp_ignores_are_neither_compared_nor_overwritten(four):
    four.run(
        "net = linear(rank)[0]; DDP._set_params_and_buffers_to_ignore_for_model(net, ['bias'])\n"
        "model = DDP(net); opt = torch.optim.Adam(net.parameters()); train(model, opt, [0])"
    )
    assert_nothing_differs(four)
    message = fail(four, "backward(model)\nassert rank != 1\nopt.step()")
    before = values(four)
    assert "Left as each rank's own, in model: module.bias." in follow(four, message)
    assert values(four) == [before[0][:-4] + each[-4:] for each in before]


def test_a_buffer_that_ddp_ignores_hinders_neither_sync_nor_refill(four):
    four.run(
        "net, opt = linear(0); net.register_buffer('mine', torch.full([1], rank, device=device))\n"
        "DDP._set_params_and_buffers_to_ignore_for_model(net, ['mine']); model = DDP(net)"
    )
    follow(four, fail(four, "backward(model)\nassert rank != 1\nopt.step()"))
    assert "nothing but any buffers" in four.sync("model")
    four.run("assert net.mine == rank; assert_replicas_equal(model)")
    assert "No refill" not in kill(four, 3)


def test_a_buffer_may_have_another_shape_on_each_rank(four):
    four.run("net, opt = linear(0); model = DDP(net)")
    grow = "net.register_buffer('cache', torch.ones(rank, device=device))\n"
    message = fail(four, f"backward(model); {grow}assert rank != 1\nopt.step()")
    assert "Left as each rank's own, in model: module.cache." in follow(four, message)
    four.run("assert len(net.cache) == rank; assert_replicas_equal(model)")
    assert_nothing_differs(four)


def test_a_module_that_was_never_initialized_hides_no_difference(four):
    four.run(
        "class Odd(torch.nn.Module):\n    def __init__(self): pass\n"
        "odd = Odd(); model, opt = build()"
    )
    follow(four, fail(four, "backward(model)\nassert rank\nopt.step()"))
    four.run("assert_replicas_equal(model)")


MESH = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
model = linear(0)[0]
"""
HYBRIDS = {
    "HSDP": "fully_shard(model, mesh=mesh)",
    "FSDP1": (
        "model = FullyShardedDataParallel(model, device_id=device, device_mesh=mesh,"
        " sharding_strategy=ShardingStrategy.HYBRID_SHARD)"
    ),
}


@pytest.mark.parametrize("wrap", HYBRIDS.values(), ids=HYBRIDS)
def test_a_shard_is_mended_from_its_replica_and_from_no_other_shard(four, wrap):
    four.run(f"{MESH}{wrap}\nopt = torch.optim.Adam(model.parameters())")
    message = fail(four, "backward(model)\nassert rank != 1\nopt.step()")
    assert advice_in(message) == ["sync model opt --rank 3"]
    before = values(four)
    follow(four, message)
    four.run("backward(model, 1); opt.step()")
    after = values(four)
    assert after[:2] == after[2:] and after[0] not in (after[1], before[0])
    # Now one shard is behind on both of its ranks, and the other on one.
    message = fail(four, "backward(model)\nassert rank == 0\nopt.step()")
    assert advice_in(message) == ["sync model opt --rank 2"]
    follow(four, message)
    assert not advice_in(fail(four, "backward(model)\nassert rank % 2\nopt.step()"))


def test_a_schedule_is_mended_across_tensor_parallel_shards(four):
    four.run(
        MESH + "from torch.distributed.tensor import parallel\n"
        "row = init_device_mesh(device.type, (4,))\n"
        "parallel.parallelize_module(model, row, parallel.RowwiseParallel())\n"
        "opt = torch.optim.SGD(model.parameters(), lr=1)\n"
        "schedule = torch.optim.lr_scheduler.StepLR(opt, 1)"
    )
    message = fail(four, "opt.step()\nassert rank\nschedule.step()")
    assert advice_in(message) == ["sync schedule --rank 1"]
    follow(four, message)
    four.run("assert opt.param_groups[0]['lr'] == 0.1")
    with pytest.raises(nbdist.RankError, match="Cannot sync model: it is sharded"):
        four.sync("model")


def test_zeros_state_is_no_replica(four):
    four.run(
        "from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO\n"
        "model = build()[0]; opt = ZeRO(model.parameters(), torch.optim.Adam)\n"
        "train(model, opt, range(2))"
    )
    assert_nothing_differs(four)
    with pytest.raises(nbdist.RankError, match="Cannot sync opt: it is sharded"):
        four.sync("opt")
    assert not advice_in(fail(four, "backward(model)\nassert rank != 1\nopt.step()"))


HIDDEN = {
    "an object": (
        "class Trainer: pass\n"
        "t = Trainer(); t.parts = {'a-b': [Trainer()]}; inner = t.parts['a-b'][0]\n"
        "inner.model, inner.opt = build(); del inner\n"
        "get = lambda: (t.parts['a-b'][0].model, t.parts['a-b'][0].opt)"
    ),
    "a closure": "def make():\n    pair = build()\n    return lambda: pair\nget = make()",
    "a module": (
        "outer = torch.nn.Module(); outer.net, outer.opt = build()\n"
        "get = lambda: (outer.net, outer.opt)"
    ),
    "a compiled wrapper": (
        "fast, opt = build(); fast = torch.compile(fast, backend='eager')\n"
        "get = lambda: (fast._orig_mod, opt)"
    ),
}


@pytest.mark.parametrize("code", HIDDEN.values(), ids=HIDDEN)
def test_a_model_is_found_and_mended_inside(four, code):
    four.run(code)
    follow(four, fail(four, "backward(get()[0])\nassert rank\nget()[1].step()"))
    four.run("train(*get(), [1]); assert_replicas_equal(get()[0])")


def test_a_loop_variable_does_not_make_two_models_one(four):
    four.run("pairs = [build(), build()]; train(*pairs[1], [0])")
    code = (
        "for net, opt in pairs:\n"
        "    if net is pairs[0][0]: backward(net); assert rank; opt.step()\n"
    )
    message = fail(four, code)
    assert advice_in(message) == ["sync pairs[0][0] pairs[0][1] --rank 1"]
    follow(four, message)
    assert_nothing_differs(four)


def test_a_name_that_one_rank_has_given_a_model_hides_no_difference(four):
    four.run("pair = build()\nif rank == 0: best = pair[0]")
    follow(four, fail(four, "backward(pair[0])\nassert rank\npair[1].step()"))
    four.run("assert_replicas_equal(pair[0])")


# Which source


def test_the_source_is_on_the_last_step_even_if_alone(four):
    four.run(
        "model, opt = build(); clean = build(); train(*clean, range(3)); train(model, opt, [0])"
    )
    message = fail(four, "backward(model, 1)\nassert rank == 2\nopt.step()")
    assert "different steps: step 1 on ranks 0-1,3, step 2 on rank 2." in message
    follow(four, message)
    four.run("train(model, opt, [2]); assert own(model) == own(clean[0])")


CUT_ON_RANK_0 = (
    PAIRS
    + """
class Cut(torch.optim.SGD):
    def step(self):
        net.weight.data += 1
        assert rank
        net.bias.data += 1

net = linear(0)[0]; model = DDP(net, process_group=group); opt = Cut(net.parameters())
"""
)


def test_a_step_that_was_cut_is_never_copied_over_a_whole_one(four):
    """Not even to bring its group to the step that the other is on."""
    message = fail(four, CUT_ON_RANK_0 + "if rank < 2: opt.step()")
    assert advice_in(message) == ["sync model --rank 1"]
    follow(four, message)


def test_an_optimizer_without_state_is_counted_right_after_a_sync(four):
    four.run("net, opt = linear(0); model = DDP(net)")
    for ahead in 3, 3, 1:
        message = fail(four, f"backward(model)\nassert rank == {ahead}\nopt.step()")
        assert advice_in(message) == [f"sync model --rank {ahead}"]
        follow(four, message)


def test_a_schedule_and_a_scale_that_missed_an_update_are_mended(four):
    four.run(
        "model, opt = build(); scaler = torch.amp.GradScaler(device.type)\n"
        "schedule = torch.optim.lr_scheduler.StepLR(opt, 1)"
    )
    code = "scaler.scale(loss_of(model, 0)).backward(); scaler.step(opt)\n"
    follow(four, fail(four, code + "assert rank == 3\nscaler.update(); schedule.step()"))
    four.run("state = opt.param_groups[0]['lr'], scaler.state_dict()['_growth_tracker']")
    assert four.pull("state") == [(pytest.approx(0.001), 1)] * 4


def test_the_parameter_that_differs_is_named_with_the_amount(four):
    four.run("model = DDP(torch.nn.Linear(700, 700).to(device))")
    code = "if rank == 0: model.module.weight.data[345, 678] += 0.25\n1 / 0"
    message = fail(four, code)
    assert "In model, module.weight differs by up to 0.25 on rank 0." in message
    assert advice_in(message) == ["sync model --rank 1"]
    follow(four, message)
    message = fail(four, "if rank == 0: model.module.weight.data += 2; 1 / 0")
    assert "differs by at least 2 on" in message


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_a_finite_source_beats_rank_0_and_the_majority(four, bad):
    four.run("model, opt = build(); train(model, opt, [0])")
    good = values(four)
    message = fail(four, f"if rank != 2: model.module[2].weight.data[5, 5] = float('{bad}')\n1 / 0")
    assert re.search(f"(?i)module.2.weight holds {bad} on ranks 0-1,3", message)
    with pytest.raises(nbdist.RankError, match=r"(?s)Nothing was copied.*rank 2 has.*--force"):
        four.sync("opt", "model")
    with pytest.raises(nbdist.RankError, match="Nothing was copied"):
        four.refill("model", rank=0, into=2)
    follow(four, message)
    assert values(four) == good


def test_a_large_model_is_read_if_a_cell_that_never_communicated_has_written_to_it(four):
    four.run("model = DDP(torch.nn.Linear(4100, 4100).to(device))")
    assert "differ" not in failure(four, "1 / 0")
    code = "with torch.no_grad(): model.module.weight[7, 7] += rank == 2\n1 / 0"
    assert advice_in(failure(four, code)) == ["sync model --rank 0"]
    assert advice_in(failure(four, "1 / 0")) == ["sync model --rank 0"]


def test_without_a_finite_replica_nothing_is_advised(four):
    four.run("model, opt = build()")
    message = fail(four, "model.module[0].bias.data[rank] = torch.nan; 1 / 0")
    assert "No rank has a finite replica" in message and "%nbdist sync" not in message


# sync


def test_sync_says_what_it_overwrites_and_puts_nan_over_numbers_only_by_force(four):
    four.run("model, opt = linear(rank); losses = [1.0 if rank else float('nan')]")
    before = values(four)
    assert "Would overwrite on ranks 1-3: model." in four.sync("model", dry_run=True)
    with pytest.raises(nbdist.RankError, match="losses holds NaN"):
        four.sync("model", "losses")
    assert values(four) == before
    report = four.sync("model", "losses", into=[1, 3], force=True)
    assert "Overwritten on ranks 1,3: model, losses." in report and "its own shard" in report
    assert values(four) == [before[0], before[0], before[2], before[0]]
    assert str(four.pull("losses")) == "[[nan], [nan], [1.0], [nan]]"


def test_sync_never_crosses_ddp_groups(four):
    four.run(DDP_PAIRS)
    before = values(four)
    four.sync("net", "opt")
    with pytest.raises(nbdist.RankError, match="no replica of rank 0's"):
        four.sync("model", into=2)
    assert values(four) == before


def test_sync_does_not_reach_shards_or_other_groups_through_their_holder(four):
    four.run(
        DDP_PAIRS + "from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO\n"
        "held = {'net': net}; zero = [ZeRO(linear(0)[0].parameters(), torch.optim.Adam)]"
    )
    four.sync("held")
    four.run("assert own(held['net']) == own(model)")
    with pytest.raises(nbdist.RankError, match="Cannot sync zero: it is sharded"):
        four.sync("zero")
    four.run("held['group'] = group")
    with pytest.raises(nbdist.RankError, match="a process group of only some ranks"):
        four.sync("held")


def test_a_ddp_model_that_is_synced_with_its_holder_trains_on(four):
    four.run("pair, clean = build(), build(); train(*pair, range(3)); train(*clean, range(6))")
    four.sync("pair")
    four.run("train(*pair, range(3, 6)); torch.testing.assert_close(own(pair[0]), own(clean[0]))")


def test_sync_puts_no_state_in_the_place_of_another_value(four):
    four.run(
        "class Meter:\n    state_dict = dict\n    def load_state_dict(self, state): pass\n"
        "meter = None if rank else Meter()"
    )
    with pytest.raises(nbdist.RankError, match="Cannot sync meter"):
        four.sync("meter")


# refill


def test_refill_takes_a_stage_from_its_own_group_and_can_be_repeated(four):
    four.run(DDP_PAIRS + "stage, IGNORE_INDEX, notes = rank // 2, -100, []")
    before = values(four)
    message = kill(four, 3)
    assert "No refill" not in message
    report = follow(four, message)
    assert "Copied from rank 2 into rank 3" in report and "Not copied" not in report
    assert values(four) == before
    assert four.pull("stage", "IGNORE_INDEX", rank=3) == (1, -100)
    four.run("notes.append(rank); later = 7 if rank < 3 else 0; del stage", ranks="2-3")
    four.run("stage = 1", ranks=2)
    assert "into rank 3: stage." in four.refill()
    assert four.pull("notes", "later", rank=3) == ([3], 0)
    four.run("train(model, opt, range(2))")
    after = values(four)
    assert after[2] == after[3] != before[3]


def test_refill_from_another_stage_leaves_out_its_model_and_can_be_corrected(four):
    four.run(DDP_PAIRS + "stage = rank // 2")
    kill(four, 3)
    report = four.refill(rank=0)
    assert re.search(r"Not copied: opt \(.*takes it from rank 2", report)
    four.run("assert stage == 0 and not {'net', 'model', 'opt'} & set(dir())", ranks=3)
    assert re.search("Overwritten on rank 3: .*stage", four.refill(rank=2))
    four.run("assert stage == rank // 2; train(model, opt, range(2))")
    assert values(four)[3] == values(four)[2]


def test_refill_copies_a_plain_replica_and_names_what_has_none(four):
    four.run(
        f"{MESH}{HYBRIDS['HSDP']}; opt = torch.optim.Adam(model.parameters())\n"
        "stage, stage_opt = linear(rank); twin, twin_opt = linear(rank % 2)\n"
        "if rank == 3: head = linear(9)[0]\n"
        "solo, odd = dist.new_group([3]), dist.new_group([1, 3])"
    )
    twins = values(four, "twin")
    os.kill(pids(four)[3], signal.SIGKILL)
    wait_until(lambda: four.status().ranks[3].state == "dead")
    message = failure(four, "pass")
    [lost] = re.findall("No refill can give rank 3 its part of (.*): build that again", message)
    assert set(re.split(", | and ", lost)) == {"model", "opt", "stage", "stage_opt", "head"}
    report = follow(four, message)
    for name in "model", "opt", "stage", "stage_opt", "solo", "head":
        assert re.search(rf"Not copied: {name} \(.*must be built again", report)
    assert values(four, "twin") == twins
    four.run(
        "assert twin_opt.param_groups[0]['params'][0] is twin.weight and odd.size() == 2", ranks=3
    )


def test_refill_gives_a_rank_neither_another_stages_name_nor_its_values(four):
    four.run("globals()[f'stage{rank // 2}'] = linear(rank // 2)[0]; mine = linear(rank)[0]")
    before = values(four, "mine")
    assert "Not copied into rank 1: mine" in four.refill("mine", into="1-3")
    assert values(four, "mine") == before
    message = kill(four, 3)
    assert "its part of mine: build" in message
    follow(four, message)
    four.run("assert 'stage0' not in dir() and own(stage1) == own(linear(1)[0])", ranks=3)


def test_refill_takes_no_stage_for_a_replica_because_of_its_seed(four):
    four.run("stage, opt = linear(0)")
    message = failure(
        four, "backward(stage); opt.step(); dist.barrier()\nif rank == 3: os._exit(1)"
    )
    assert "Not copied: stage" in follow(four, message)


def test_refill_comes_from_the_replica_that_the_advice_copies(four):
    four.run("model, opt = build(); train(model, opt, [0])")
    good = values(four)
    code = (
        "if rank in (0, 1): model.module[0].bias.data[0] = torch.nan\ndist.barrier(); x.tolist()\n"
    )
    follow(four, failure(four, code + "if rank == 3: os._exit(1)"))
    assert values(four) == good


def test_refill_by_name_keeps_an_optimizer_tied_to_its_model(four):
    four.run("model, opt = build(); train(model, opt, [0])")
    kill(four, 1)
    four.refill("model")
    four.refill()
    four.run("train(model, opt, [1]); assert_replicas_equal(model)")


def test_a_lone_rank_has_no_refill():
    with nbdist.start(nproc=1, device="cpu") as cluster:
        failure(cluster, "import os; os._exit(1)")
        cluster.run("made = 1")
        with pytest.raises(nbdist.OptionError, match="no rank to copy from"):
            cluster.refill()


# In a notebook

SLOW_TO_COMPARE = """%%distributed
import os, time

class Rate:
    def __float__(self):
        while not os.path.exists({gate!r}): time.sleep(0.01)
        return 0.1

opt = torch.optim.SGD([torch.ones(1, requires_grad=True)]); opt.param_groups[0]["lr"] = Rate()
dist.barrier(); 1 / 0
"""


def test_an_interrupt_ends_a_slow_comparison_and_costs_no_rank(kernel, tmp_path):
    cell = kernel.begin(SLOW_TO_COMPARE.format(gate=str(tmp_path / "gate")))
    kernel.follow(cell, lambda _: "Comparing the replicas" in str(cell.messages[-1:]))
    kernel.interrupt()
    assert "were not compared, and may differ" in kernel.finish(cell).error
    (tmp_path / "gate").touch()
    kernel.run("%%distributed\nopt")


def test_the_advice_works_as_printed_in_a_notebook(kernel):
    kernel.run(f"%%distributed\n{TRAINING}\nstate = dict(zip(['model', 'opt/1'], build()))")
    code = "loss_of(state['model'], 0).backward()\nassert rank\nstate['opt/1'].step()"
    [line] = advice_in(kernel.fail(f"%%distributed\n{code}").error)
    assert "Would overwrite on rank 0" in kernel.run(f"%nbdist {line} --dry-run").text
    assert "Overwritten on rank 0" in kernel.run(f"%nbdist {line}").text
    kernel.run("%%distributed\nassert_replicas_equal(state['model'])")


def test_a_compiled_model_can_be_refilled_twice(cluster):
    cluster.run(
        "ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))\n"
        "model = torch.compile(ddp, backend='eager'); del ddp"
    )
    for _ in range(2):
        cluster.run("model(torch.ones(2)).backward()")
        told = failure(cluster, "import os\nif rank == 2: os._exit(1)")
        assert "%nbdist refill" in told and "No refill" not in told
        cluster.refill()
    cluster.run("model(torch.ones(2)).backward()")
