"""After a failure the next step is a clean run's, or the model is named and raises."""

import re

import pytest
from hanging import failure

import nbdist

DROPPED = "gradients were dropped"
SCHEDULES = "GPipe 1F1B Interleaved1F1B LoopedBFS InterleavedZeroBubble ZBVZeroBubble DualPipeV"
WAYS = [
    "ddp, accumulating",
    "fsdp2, accumulating, bf16",
    "hsdp, accumulating",
    "fsdp1",
    "fsdp1, accumulating, bf16",
    "tensor parallel",
    *SCHEDULES.split(),
    "Interleaved1F1B, fsdp2",
]


def fail_at(cluster, point, visits=1, who="rank == 1"):
    cluster.push(planned=point, visits=visits, fault=f"if {who}: 1 / 0")
    message = failure(cluster, "train(2)")
    cluster.push(planned=None)
    assert "ZeroDivisionError" in message
    return message


@pytest.mark.parametrize("way", WAYS)
def test_a_pass_that_is_cut_leaves_nothing_in_the_next_step(training, way):
    cluster = training(way)
    late = 8 if "accumulating" in way else 2
    # The first of them is in the very first step, in which the ranks learn each other's shapes.
    for point, visits, who in [("forward", 1, "rank == 1"), ("backward", late, "rank == 2")]:
        assert not re.search("cannot be used|Build", fail_at(cluster, point, visits, who))
        cluster.run("train(1)", timeout=99)
    fail_at(cluster, "reduced", who="True")
    cluster.run("before = step; train(2); assert steps_taken() == before + 2", timeout=99)


@pytest.mark.parametrize("beside_others", [False, True], ids=["alone", "beside other schedules"])
def test_pipelines_that_share_their_stages_learn_their_shapes_again_together(
    training, beside_others
):
    cluster = training(way := "Interleaved1F1B, fsdp2")
    if beside_others:  # one that has run and one that has not
        again = f"build({way!r}, tidy=False)"
        cluster.run(f"train(1); others = [backward]; {again}; others += [backward]; {again}")
    # The pipeline of ranks 1 and 3 has learnt them by then, and that of ranks 0 and 2 has not.
    cluster.push(planned="backward", visits=1, fault="if rank == 0: dist.barrier(everyone)")
    assert not re.search("cannot be used|Build", failure(cluster, "train(1)"))
    cluster.run("planned = others = None; train(2); assert steps_taken() == 2", timeout=99)


SCHEDULE = """
schedule = next(e.cell_contents for e in backward.__closure__ if hasattr(e.cell_contents, "eval"))
def evaluate():
    stages, data = torch_private.stages_of(schedule), batch(0).repeat(2, 1)
    schedule.eval(*[data] * stages[0].is_first, target=data)
"""


def test_a_pipeline_that_is_cut_as_it_turns_to_evaluation_trains_on(training):
    cluster = training("Interleaved1F1B")
    cluster.run(f"train(1)\n{SCHEDULE}")
    # No rank has finished learning the new shapes by then, so none differs from the others.
    cluster.push(planned="forward", visits=1, fault="if rank == 3: 1 / 0")
    assert not re.search("cannot be used|Build", failure(cluster, "evaluate()"))
    cluster.run("del schedule; planned = None; train(2); assert steps_taken() == 3", timeout=99)


def test_a_pipeline_beside_one_that_has_not_run_loses_no_gradient_unsaid(training):
    cluster = training("GPipe")
    cluster.run(
        "pair, alone = dist.new_subgroups(2)[0], dist.new_subgroups(1)[0]\n"
        "own = dist.DeviceMesh.from_group(alone, device.type)\n"
        "part = fsdp.fully_shard(blocks(1), mesh=own)\n"
        "stage = pipelining.PipelineStage(part, rank % 2, 2, device, group=pair)\n"
        "schedule = pipelining.ScheduleGPipe(stage, 2, loss_of)\n"
        "if rank < 2: schedule.step(*[batch(0)] * (rank == 0), target=batch(0))\n"
        "def has_gradients(): return any(each.grad is not None for each in part.parameters())"
    )
    assert "gradients" not in failure(cluster, "typo")
    cluster.run(
        "kept = [each.grad.to_local().clone() for each in part.parameters()]\n"
        "schedule.step(*[batch(0)] * (rank == 0), target=batch(0))\n"
        "grown = zip(part.parameters(), kept)\n"
        "assert not all(torch.equal(each.grad.to_local(), old) for each, old in grown)",
        ranks=[0, 1],
    )
    assert DROPPED in failure(cluster, "if rank == 0: dist.barrier()")
    cluster.run("assert not has_gradients(); del schedule, stage, part")


MICROBATCH = "model.set_requires_gradient_sync(False); whole_batch(7)\n"


@pytest.mark.parametrize(
    "ending, options",
    [("if rank == 0: dist.barrier()", {}), ("1 / 0", {}), ("time.sleep(99)", {"timeout": 2})],
    ids=["hang", "error", "interrupt"],
)
def test_fsdp2_forgets_the_microbatches_of_a_failed_cell_and_reduces_again(
    training, ending, options
):
    cluster = training("fsdp2")
    cluster.run("train(1)\n" + MICROBATCH)
    assert DROPPED in failure(cluster, MICROBATCH + ending, **options)
    cluster.run("optimizer.zero_grad(); train(2)")


def test_a_typo_between_two_cells_of_one_step_changes_nothing(training):
    cluster = training("fsdp2, accumulating, bf16")
    cluster.run(
        "model.set_requires_gradient_sync(False)\n"
        "for part in (1, 2): loss_of(model(batch(0, part))).backward()"
    )
    assert "gradients" not in failure(cluster, "typo")
    cluster.run("model.set_requires_gradient_sync(True); whole_batch(0); before_update()")


def test_whole_gradients_can_be_looked_at_and_other_models_keep_theirs(training):
    cluster = training("ddp")
    cluster.run("other = blocks(); loss_of(other(batch(0))).backward()")
    assert "kept until the next backward pass" in fail_at(cluster, "reduced", who="True")
    cluster.run("before_update(); train(2)")
    cluster.run("assert all(each.grad is not None for each in other.parameters()); del other")


def assert_unusable(cluster):
    with pytest.raises(nbdist.RankError) as caught:
        cluster.run("train(1)", timeout=99)
    assert "Error: model cannot be used" in caught.value.report  # a pipeline wraps it


@pytest.mark.parametrize("way", ["ddp", "fsdp2", "fsdp1", "tensor parallel", "1F1B"])
def test_a_rank_that_missed_a_step_makes_the_model_raise_until_it_has_taken_it(training, way):
    cluster = training(way)
    cluster.run(f"twin = model, optimizer, backward; build({way!r}, tidy=False); train(1)")
    message = fail_at(cluster, "reduced")
    assert "twin" not in message
    cluster.run("del twin")
    assert "of model and optimizer have taken different numbers of optimizer steps" in message
    assert "intact" not in message
    assert ("%nbdist sync" if way == "ddp" else "in a cell with --ranks 1.") in message
    assert_unusable(cluster)
    assert "cannot be used" in failure(cluster, "optimizer.step()", ranks=0)
    if way == "ddp":
        cluster.sync("model", "optimizer", "scheduler", rank=0)
    else:
        cluster.run("optimizer.step(); scheduler.step(); optimizer.zero_grad()", ranks=1)
    cluster.run("train(2); assert steps_taken() == 4")


def test_a_torn_model_can_be_read_and_works_once_it_is_loaded(training):
    cluster = training("fsdp2")
    cluster.run(
        "import copy; train(1); trained = model, optimizer, scheduler\n"
        "saved = copy.deepcopy([each.state_dict() for each in trained])"
    )
    fail_at(cluster, "reduced")
    cluster.run("[each.full_tensor() for each in model.state_dict().values()];")
    cluster.run("model[0].load_state_dict(model[0].state_dict());")
    assert "model cannot be used" in failure(cluster, "whole_batch(0)")
    cluster.run(
        "for each, state in zip(trained, saved): each.load_state_dict(state)\n"
        "train(2); del saved, each, trained"
    )


CHECKPOINT = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
def states():
    weights, state = get_state_dict(model, optimizer)
    return {"weights": weights, "state": state, "scheduler": scheduler.state_dict()}
def load():
    dcp.load(found := states(), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=found["weights"], optim_state_dict=found["state"]
    )
    scheduler.load_state_dict(found["scheduler"])
"""


@pytest.mark.parametrize("way", ["ddp", "fsdp2", "fsdp1"])
def test_a_distributed_checkpoint_loads_whole_after_a_failed_first_step(training, way, tmp_path):
    """torch loads no state into an optimizer that has none yet and holds gradients."""
    cluster = training(way)
    cluster.push(folder=str(tmp_path))
    cluster.run(CHECKPOINT + "train(2); dcp.save(states(), checkpoint_id=folder);")
    anew = (
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
    )
    one = "rank == 1"
    for who, then in [("True", "pass"), (one, "pass"), (one, "model.zero_grad()"), (one, anew)]:
        cluster.run(f"build({way!r})")
        fail_at(cluster, "reduced", who=who)
        cluster.run(f"{then}; load(); assert steps_taken() == 2; train(2)", timeout=99)


@pytest.mark.parametrize("who", ["rank == 1", "True"])
def test_a_failed_first_step_can_be_finished_after_a_checkpoint_was_saved(training, who):
    cluster = training("fsdp2")
    fail_at(cluster, "reduced", who=who)
    cluster.run(CHECKPOINT + "states();")
    cluster.run(f"if {who}: optimizer.step(); scheduler.step(); optimizer.zero_grad()")
    cluster.run("assert steps_taken() == 1; train(2)")


RELOAD = "for each in (model, optimizer): each.load_state_dict(each.state_dict())\n"


@pytest.mark.parametrize("way", ["ddp", "fsdp2", "fsdp1", "GPipe"])
def test_loads_do_not_mend_a_first_step_that_gave_only_some_ranks_a_state(training, way):
    cluster = training(way)
    cluster.run("import copy; first = copy.deepcopy(model.state_dict())")
    fail_at(cluster, "reduced")
    load = RELOAD + "model.load_state_dict(first); scheduler.last_epoch = 0\n"
    for before in (load, ""):
        told = failure(cluster, before + "backward(0); optimizer.step()")
        assert "[ranks 0-3]" in told and "The optimizer has no state on rank 1" in told
    cluster.run("optimizer.state.clear(); optimizer.param_groups[0]['lr'] = 1e-2; train(2)")


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
@pytest.mark.parametrize("cure", ["load", "build"])
def test_a_checkpoint_without_the_scheduler_mends_nothing(training, way, cure):
    cluster = training(way)
    cluster.run(
        "import copy; train(1); old = scheduler\n"
        "saved = copy.deepcopy([each.state_dict() for each in (model, optimizer, scheduler)])"
    )
    fail_at(cluster, "reduced")
    load = "model.load_state_dict(saved[0]); optimizer.load_state_dict(saved[1])\n"
    for before in (load, ""):
        assert "The schedulers are on different steps" in failure(cluster, before + "train(1)")
        assert cluster.run("print(steps_taken())").stdout == ["1\n"] * 4
    cures = {
        "load": "scheduler.load_state_dict(saved[2])",
        "build": "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
    }
    cluster.run(f"{cures[cure]}; train(2); del old, saved")


@pytest.mark.parametrize("way", ["fsdp2", "fsdp1", "GPipe"])
def test_a_load_that_has_loaded_nothing_mends_nothing(training, way):
    cluster = training(way)
    cluster.run("train(1)")
    fail_at(cluster, "reduced")
    cluster.run("model.load_state_dict({}, strict=False);")
    if way == "GPipe":
        misshapen = (
            "model.load_state_dict({name: torch.ones(1, 1, 1) for name in model.state_dict()})"
        )
        assert "size mismatch" in failure(cluster, misshapen)
    assert_unusable(cluster)
    cluster.run(RELOAD + "scheduler.last_epoch = 0; backward(0); optimizer.step()")


def test_no_step_is_owed_to_weights_that_have_been_loaded(training):
    cluster = training("fsdp2")
    cluster.run("optimizer = torch.optim.SGD(model.parameters(), 0.1); del scheduler")
    turn = "whole_batch(0); assert rank != {}; optimizer.step(); optimizer.zero_grad()\n"
    assert "with --ranks 1" in failure(cluster, turn.format(1))
    cluster.run("model.load_state_dict(model.state_dict())\n" + 2 * turn.format(None))


@pytest.mark.parametrize("old", ["scheduler", "None"])
def test_a_new_scheduler_does_not_mend_the_rates_that_the_old_have_left(training, old):
    cluster = training("fsdp2")
    fail_at(cluster, "stepped")
    cluster.run(f"old = {old}; scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)")
    assert "optimizer cannot be used" in failure(cluster, "train(1)")
    cluster.run("optimizer.param_groups[0]['lr'] = 9e-3; del old")
    cluster.run("train(2)")


def test_a_stage_whose_optimizer_keeps_no_state_is_mended_by_a_load(training):
    cluster = training("GPipe")
    cluster.run("del scheduler\nif rank == 1: optimizer = torch.optim.SGD(model.parameters())")
    turn = "backward(0); assert rank != {}; optimizer.step(); optimizer.zero_grad()"
    assert "cannot be used" in failure(cluster, turn.format(1))
    cluster.run(RELOAD + turn.format(None))


def test_a_checkpoint_of_the_trained_weights_alone_mends_a_model(training):
    cluster = training("fsdp2")
    cluster.run("model[0].up.weight.requires_grad_(False)")
    turn = "backward(0); assert rank != {}; optimizer.step(); optimizer.zero_grad()\n"
    cluster.run(turn.format(None))
    assert "cannot be used" in failure(cluster, turn.format(1))
    cluster.run(
        "trained = model.state_dict(); del trained['0.up.weight']\n"
        "model.load_state_dict(trained, strict=False); del trained\n"
        "optimizer.load_state_dict(optimizer.state_dict())\n" + turn.format(None)
    )


def test_a_model_stays_torn_when_a_rank_cannot_say_how_its_part_stands(training):
    cluster = training("fsdp2")
    cluster.run("from nbdist.rank.recovery.tear import Tear; real = Tear.report; train(1)")
    cluster.run("Tear.report = None", ranks=1)
    try:
        message = fail_at(cluster, "reduced")
    finally:
        cluster.run("Tear.report = real")
    assert "could not be put in order" in message and "intact" not in message
    assert_unusable(cluster)


def test_replicas_with_two_optimizers_of_one_size_work_once_they_are_synced(cluster):
    cluster.run(
        "net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
        "a, b = (torch.optim.Adam([each]) for each in net.parameters())\n"
        "def turn(fails=None):\n"
        "    net(torch.ones(1)).backward(); assert rank != fails; a.step(); b.step()"
    )
    assert "%nbdist sync net a b --rank 0" in failure(cluster, "turn(fails=1)")
    cluster.sync("net", "a", rank=0)
    assert "b cannot be used" in failure(cluster, "b.step()")
    cluster.sync("b", rank=0)
    cluster.run("turn()")
    assert len(set(cluster.run("print(net.module.weight, net.module.bias)").stdout)) == 1


TWO_OPTIMIZERS = """
weights = list(model.parameters())  # `optimizer` stays, as a spare
a, b = torch.optim.Adam(weights[:2]), torch.optim.Adam(weights[2:4])
def turn(before=(), between=()):
    model.zero_grad(); backward(0)
    assert rank not in before; a.step()
    assert rank not in between; b.step()
def reload(*parts):
    for each in (model, *parts): each.load_state_dict(each.state_dict())
def steps():
    return [int(each.state[each.param_groups[0]["params"][0]]["step"]) for each in (a, b)]
"""


@pytest.fixture
def two_optimizers(training):
    built = []

    def build(way="GPipe"):
        built.append(cluster := training(way))
        cluster.run(TWO_OPTIMIZERS)
        return cluster

    yield build
    for cluster in built:
        cluster.run("del a, b, weights")


@pytest.mark.parametrize("way", ["fsdp2", "GPipe"])
@pytest.mark.parametrize("earlier", ["", "turn(); "])
def test_loading_one_of_two_optimizers_does_not_mend_the_other(two_optimizers, way, earlier):
    cluster = two_optimizers(way)
    cluster.run("turn()")
    assert "cannot be used" in failure(cluster, earlier + "turn([1], between=range(4))")
    for before in ("reload(b); ", ""):
        assert "cannot be used" in failure(cluster, before + "turn()")
    cluster.run("reload(a); turn()")


def test_a_second_optimizer_that_only_one_stage_has_must_be_loaded_too(two_optimizers):
    cluster = two_optimizers()
    cluster.run("if rank: b = type('Absent', (), {'step': int})")
    assert "cannot be used" in failure(cluster, "turn(); turn([1])")
    cluster.run("reload(a)")
    assert "Not every optimizer on rank 0" in failure(cluster, "turn()")
    cluster.run("reload(b)", ranks=0)
    cluster.run("turn()")


BETAS = "b.param_groups[0]['betas'] = 0.9, 0.999; b.step()"


@pytest.mark.parametrize(
    ("earlier", "cell", "rest"),
    [
        ("", "turn(between=[1])", "b.step()"),
        ("", "turn(); turn(between=[1])", "b.step()"),
        ("backward(0)", "a.step(); assert rank != 1; b.step()", "b.step()"),
        ("", "backward(0); a.step(); b.param_groups[0]['betas'] *= rank != 1; b.step()", BETAS),
        ("", "turn([1])", "a.step(); b.step()"),
    ],
)
def test_a_stage_raises_until_all_its_optimizers_have_stepped(two_optimizers, earlier, cell, rest):
    cluster = two_optimizers()
    cluster.run(f"turn(); {earlier}")
    assert "in a cell with --ranks 1." in failure(cluster, cell)
    assert "cannot be used" in failure(cluster, "b.step()", ranks=0)
    cluster.run(rest, ranks=1)
    assert len(set("".join(cluster.run("turn(); print(*steps())").stdout).split())) == 1


def test_loads_give_no_state_to_a_second_optimizer_that_missed_its_first_step(two_optimizers):
    cluster = two_optimizers()
    assert "Only some optimizers of model" in failure(cluster, "turn(between=[1])")
    assert "has no state on rank 1" in failure(cluster, "reload(a, b); turn()")


@pytest.mark.parametrize("way", ["fsdp2", "GPipe"])
@pytest.mark.parametrize("earlier", ["", "turn(); "])
def test_a_step_that_all_ranks_have_left_half_done_can_be_finished(two_optimizers, way, earlier):
    cluster = two_optimizers(way)
    told = failure(cluster, earlier + "turn(between=range(4))")
    assert "b did not step on the last gradients" in told
    cluster.run("b.step(); turn(); assert len(set(steps())) == 1")


@pytest.mark.parametrize("earlier", ["", "turn(); "])
def test_the_rest_of_a_step_takes_no_rank_past_the_others(two_optimizers, earlier):
    cluster = two_optimizers("fsdp2")
    cluster.run("turn()")
    told = failure(cluster, earlier + "turn([1], between=range(4))")
    assert "The shards of model and a have" in told and "with --ranks 1." in told
    assert "b has taken as many steps" in failure(cluster, "a.step(); b.step()", ranks=1)
    assert len(set(cluster.run("turn(); print(steps())").stdout)) == 1


def test_the_rest_of_a_step_may_have_an_optimizer_of_frozen_weights(two_optimizers):
    cluster = two_optimizers()
    cluster.run("for each in weights[:2]: each.requires_grad_(False)")
    assert "with --ranks 1." in failure(cluster, "turn(); turn([1])")
    cluster.run("a.step(); b.step()", ranks=1)
    cluster.run("turn()")


def test_stages_with_different_numbers_of_optimizers_and_schedulers_are_compared(training):
    cluster = training("GPipe")
    cluster.run(
        "del optimizer, scheduler; groups = [[each] for each in model.parameters()]\n"
        "opts = list(map(torch.optim.Adam, [model.parameters()] if rank else groups))\n"
        "rates = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in opts]\n"
        "def turn(fails=None):\n"
        "    model.zero_grad(); backward(0)\n"
        "    for each in opts: each.step()\n"
        "    assert rank != fails\n"
        "    for each in rates: each.step()"
    )
    assert "step" not in failure(cluster, "turn(); turn(); 1 / 0")
    assert "have schedulers on different steps" in failure(cluster, "turn(fails=0)")
    assert "cannot be used" in failure(cluster, "turn()")
    cluster.run("for each in rates: each.step()", ranks=0)
    cluster.run("turn(); del opts, rates, groups")


def test_an_idle_optimizer_tears_no_pipeline(two_optimizers):
    cluster = two_optimizers()
    cluster.run("if rank: b = None")
    turns = "for _ in range(2): model.zero_grad(); backward(0); a.step()\n"
    assert "step" not in failure(cluster, turns + "1 / 0")
    cluster.run(turns)


def test_loading_other_models_of_the_same_size_does_not_mend_the_torn_one(training):
    cluster = training("fsdp2")
    cluster.run(
        "from torch.distributed.fsdp import fully_shard\n"
        "nets = [fully_shard(torch.nn.Linear(4, 4).to(device)) for _ in range(3)]\n"
        "opts = [torch.optim.SGD(each.parameters(), 0.1) for each in nets]\n"
        "ones = torch.ones(4, device=device)"
    )
    cut = "sum(each(ones).sum() for each in nets).backward(); assert rank != 1; opts[0].step()"
    assert "cannot be used" in failure(cluster, cut)
    load = "for each in nets[{}]: each.load_state_dict(each.state_dict())"
    cluster.run(load.format("1:"))
    assert "cannot be used" in failure(cluster, "nets[0](ones)")
    cluster.run(load.format(":1"))
    cluster.run("nets[0](ones).sum().backward(); opts[0].step(); del nets, opts, each")


def test_a_model_that_is_built_again_is_not_taken_for_the_torn_one(training):
    cluster = training("GPipe")
    fail_at(cluster, "reduced")
    cluster.run("old = model, optimizer; build('GPipe', tidy=False); train(1)")
    assert "of model" not in fail_at(cluster, "forward")
    assert "in the failed cell: 1 on ranks 0-1,3, 0 on rank 2" in fail_at(
        cluster, "reduced", 1, "rank == 2"
    )
    cluster.run("del old")
    assert_unusable(cluster)


def test_shards_whose_schedulers_are_apart_raise_until_they_are_level(training):
    cluster = training("fsdp2")
    message = fail_at(cluster, "stepped")
    assert "schedulers on different steps: 1 on ranks 0,2-3, 0 on rank 1" in message
    assert "optimizer cannot be used" in failure(cluster, "train(1)")
    cluster.run("scheduler.step()", ranks=1)
    cluster.run("train(2)")


def test_zero_takes_a_step_on_all_ranks_or_on_none(training):
    cluster = training("zero")
    cluster.run("train(1)")
    assert "cannot be used" not in fail_at(cluster, "reduced")
    cluster.run("assert steps_taken() == 1; train(2)")


def test_a_step_that_raises_half_way_makes_its_model_raise_and_one_that_did_nothing_does_not(
    training,
):
    cluster = training("ddp")
    cluster.run("train(1); from unittest import mock")
    early = "with mock.patch.object(optimizer, '_init_group', side_effect=MemoryError): train(1)"
    assert "cannot be used" not in failure(cluster, early)
    cluster.run("train(1)")
    late = "optimizer.state[list(model.parameters())[-1]]['exp_avg'].resize_(3); train(1)"
    assert "the values of model and optimizer may be partly updated" in failure(cluster, late)
    assert_unusable(cluster)


def test_a_model_that_only_a_closure_holds_is_put_in_order_too(training):
    cluster = training("fsdp2")
    cluster.run(
        "def hide(*names):\n"
        "    held = {name: globals().pop(name) for name in names}\n"
        "    def with_them(function):\n"
        "        globals().update(held)\n"
        "        try: function()\n"
        "        finally: [globals().pop(name) for name in held]\n"
        "    return with_them\n"
        "with_them = hide('model', 'optimizer', 'scheduler')"
    )
    cluster.push(planned="backward", visits=2, fault="1 / 0")
    assert DROPPED in failure(cluster, "with_them(lambda: train(1))")
    cluster.run("with_them(lambda: train(2)); del with_them")


def test_accelerate_begins_its_accumulation_again(cluster):
    cluster.run(
        "import accelerate\n"
        "accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)\n"
        "net = torch.nn.Linear(1, 1, bias=False); net.weight.data.zero_()\n"
        "model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=1))\n"
        "def turn(value):\n"
        "    with accelerator.accumulate(model):\n"
        "        accelerator.backward(model(torch.tensor([value])).sum())\n"
        "        optimizer.step(); optimizer.zero_grad()"
    )
    failure(cluster, "turn(100.0); 1 / 0")
    cluster.run(
        "for value in (3.0, 6.0, 9.0): turn(value)\nassert round(net.weight.item(), 4) == -6"
    )


def test_a_failed_cell_leaves_alone_a_model_that_trains_in_the_background(training):
    cluster = training("fsdp2")
    cluster.run(
        "import threading\n"
        "here, go = threading.Event(), threading.Event()\n"
        "planned, visits, fault = 'forward', 5, 'here.set(); go.wait()'\n"
        "def work():\n"
        "    if device.type == 'cuda': torch.cuda.set_device(device)\n"
        "    train(3)\n"
        "thread = threading.Thread(target=work); thread.start(); here.wait();"
    )
    failure(cluster, "typo")
    cluster.run("go.set(); thread.join(); assert steps_taken() == 3", timeout=99)


ONE_WEIGHT = """
import threading
net = torch.nn.Linear(1, 1, bias=False)
def backward(): net(torch.tensor([rank + 1.0])).sum().backward()
"""


def test_a_gradient_in_a_flat_buffer_stays_there(cluster):
    cluster.run(ONE_WEIGHT + "flat = torch.zeros(1); net.weight.grad = flat.view(1, 1)")
    failure(cluster, "backward(); typo")
    cluster.run("backward(); dist.all_reduce(flat); assert net.weight.grad.item() == 6")


def test_a_thread_that_has_trained_and_ended_is_not_taken_for_a_later_one(cluster):
    cluster.run(
        ONE_WEIGHT + "thread = threading.Thread(target=backward); thread.start(); thread.join()\n"
        "threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()\n"
        "from nbdist.rank.recovery import gradients"
    )
    cluster.run("assert not gradients.is_training_in_background()")


def test_a_wrapper_whose_constructor_raised_is_no_model(cluster):
    cluster.run(ONE_WEIGHT + "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP")
    assert "Build" not in failure(cluster, "backward(); FSDP(net, auto_wrap_policy=7)")
    cluster.run("backward(); assert net.weight.grad.item() == rank + 1")


def test_a_pass_that_is_cut_after_a_checkpoints_inner_pass_counts_as_cut(cluster):
    code = (
        "x = torch.ones(1, requires_grad=True) * 1; x.register_hook(lambda _: 1 / 0)\n"
        "torch.utils.checkpoint.checkpoint(net, x, use_reentrant=True).backward()"
    )
    assert DROPPED in failure(cluster, ONE_WEIGHT + "import torch.utils.checkpoint\n" + code)


LOCAL = """
def fit(net, fails):
    own = torch.optim.Adam(net.parameters())
    its = torch.optim.lr_scheduler.StepLR(own, 1)
    for number in range(2):
        loss_of(net(batch(number))).backward()
        assert fails != ("before", number, rank)
        own.step(); its.step(); own.zero_grad()
    assert fails != ("after", rank)
"""


def test_a_model_is_torn_though_its_optimizer_was_a_local_or_is_built_again(training):
    cluster = training("fsdp2")
    assert "The shards of model have" in failure(cluster, LOCAL + "fit(model, ('before', 1, 1))")
    assert "model cannot be used" in failure(cluster, "fit(model, None)")


def test_what_only_a_traceback_keeps_alive_tears_nothing(training):
    cluster = training("fsdp2")
    for net in ("model", "shard(blocks(), mesh=mesh(4))"):
        code = f"{LOCAL}fit(model, None); fit({net}, ('after', 0))"
        assert "cannot be used" not in failure(cluster, code)


def test_a_missed_step_cannot_be_taken_once_its_gradients_are_gone(training):
    cluster = training("fsdp2")
    fail_at(cluster, "reduced")
    message = failure(cluster, "optimizer.zero_grad(); optimizer.step()", ranks=1)
    assert "that this rank has missed are gone" in message
    assert_unusable(cluster)


def test_replicas_with_equal_weights_do_not_step_with_unequal_state(training):
    cluster = training("ddp")
    fail_at(cluster, "reduced")
    cluster.run("import pickle; assert b'nbdist' not in pickle.dumps(model.module[0].up)")
    cluster.run("for each in model.module[:2].parameters(): each.data.zero_()")
    assert "model cannot be used" in failure(cluster, "whole_batch(0)")
    cluster.sync("model", rank=0)
    cluster.run("with torch.no_grad(): model(batch(0))")
    assert "optimizer cannot be used" in failure(cluster, "optimizer.step()")


def test_ddp_reduces_again_after_a_loop_that_switched_that_off_by_hand(training):
    cluster = training("ddp")
    failure(cluster, "model.require_backward_grad_sync = False; whole_batch(5); typo")
    cluster.run("train(2)")


def test_a_sharded_model_can_still_be_converted_after_a_failure(training):
    """torch swaps a DTensor then, which it refuses for one with a weak reference."""
    cluster = training("fsdp2")
    cluster.run("train(1); whole_batch(0)")
    failure(cluster, "whole_batch(0); optimizer.step(); typo")
    cluster.run("optimizer.zero_grad(); model.double();")


def test_it_is_told_when_only_one_of_two_optimizers_has_stepped(cluster):
    code = (
        "net = torch.nn.Linear(1, 1); a, b = (torch.optim.SGD([e]) for e in net.parameters())\n"
        "for left in (2, 1, 0): net(torch.ones(1)).backward(); a.step(); 1 / left; b.step()"
    )
    assert "b did not step on the last gradients" in failure(cluster, code)


def test_the_source_is_not_the_rank_that_raised_half_way(training):
    cluster = training("ddp")
    code = "train(1); assert rank > 1\nfor group in optimizer.param_groups: group['lr'] /= 2"
    assert "%nbdist sync optimizer scheduler --rank 2" in failure(cluster, code)


def test_the_error_of_a_signals_handler_is_not_lost_while_gradients_are_noted(training):
    cluster = training("ddp")
    cluster.run(
        "import signal\n"
        "def preempted(*_): raise TimeoutError('from a handler')\n"
        "signals, before = [], signal.signal(signal.SIGUSR1, preempted)\n"
        "class Signalling(torch.nn.Parameter):\n"
        "    grad = property(lambda _: signal.raise_signal(signals.pop()) if signals else None)\n"
        "first = torch.nn.ParameterList([Signalling(torch.ones(1))])\n"
        "other = blocks(); loss_of(other(batch(0))).backward()"
    )
    code = "signals += [signal.SIGUSR1]; torch.ones(1, requires_grad=True).sum().backward()"
    message = failure(cluster, code)
    assert "TimeoutError" in message
    assert "gradients" not in message
    cluster.run("signal.signal(signal.SIGUSR1, before); del first, other")
