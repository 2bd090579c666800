"""--profile on real ranks."""

import json

import pytest
from made_up_profiles import assert_slices_nest, words

import nbdist

SETUP = """
import os, time
from torch.profiler import record_function
turns = 0
def is_late(late):
    "It answers there once the others have passed, so a busy machine cannot shorten their wait."
    global turns
    turns += 1
    os.mkdir(f"{gate}/{turns}-{rank}")
    while rank == late and len(os.listdir(gate)) < turns * world_size: time.sleep(0.005)
    return rank == late
def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 48))
"""
MODELS = {
    "DDP": "model = torch.nn.parallel.DistributedDataParallel(layers())",
    "FSDP2": """
from torch.distributed.fsdp import fully_shard
model = layers()
for each in (model[0], model[2], model): fully_shard(each)
""",
    "tensor parallel": """
from torch.distributed.tensor import init_device_mesh, parallel
plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
model = parallel.parallelize_module(layers(), init_device_mesh("cpu", (3,)), plan)
""",
    "compiled": """
model = torch.nn.parallel.DistributedDataParallel(torch.compile(layers(), backend="aot_eager"))
""",
}


@pytest.fixture(scope="module")
def ranks(warm_cluster, tmp_path_factory):
    """One set for the file, so every test is also a profile after another."""
    warm_cluster.restart(nproc=3, backend="auto")
    set_up(warm_cluster, tmp_path_factory.mktemp("gate"))
    return warm_cluster


def set_up(cluster, gate):
    cluster.run(f"gate = '{gate}'{SETUP}")


def profiled(cluster, code, **options):
    cluster.run(code, profile=True, **options)
    return cluster.trace.profile


def operators(profile):
    return {row.name: row for row in profile.operators}


def assert_waited_for(profile, late, seconds):
    assert profile.stragglers == (late,), profile
    for row in profile.ranks:
        assert sum(row.parts) == pytest.approx(row.seconds)
        if row.rank == late:
            assert row.caused_s > seconds
        else:
            assert row.waiting_s > seconds, profile


@pytest.mark.parametrize("kind", MODELS)
def test_a_rank_that_sleeps_in_a_backward_pass_is_the_cause_and_its_peers_wait(ranks, kind):
    step = """
x = torch.ones(6, 48, requires_grad=True)
loss = model(x).sum()
time.sleep(pause * is_late(1))
loss.backward()
total = x.grad.sum().item()
"""
    ranks.run(f"{MODELS[kind]}\npause = 0\n{step}")
    plain = ranks.pull("total")
    profile = profiled(ranks, f"pause = 1\n{step}")
    assert ranks.pull("total") == plain
    assert_waited_for(profile, late=1, seconds=0.6)
    assert profile.ranks[1].other_s > 0.99
    assert all(row.compute_s > 0 for row in profile.ranks[::2])
    assert operators(profile)["aten::addmm"].calls == 2
    assert "Rank 1 is the straggler: ranks 0,2 waited" in words(profile)
    assert "on Python, sleep, loading data or the like, against their" in words(profile)


def test_a_pipelines_stages_wait_for_the_slow_one(ranks):
    if ranks.run("print(torch.__version__ < '2.13')").stdout[0] == "True\n":
        pytest.skip("this torch has no pipelines over gloo")
    ranks.run("""
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
part, pause = layers(), 0
part.register_forward_hook(lambda *_: time.sleep(pause * (rank == 1)))
stage = PipelineStage(part, rank, 3, device)
schedule = ScheduleGPipe(stage, 3, loss_fn=torch.nn.functional.mse_loss)
def step(x=torch.ones(6, 48)):
    schedule.step(*[x] * (rank == 0), target=x if rank == 2 else None)
step()
""")
    profile = profiled(ranks, "pause = 0.4; step()")
    assert_waited_for(profile, late=1, seconds=0.6)
    assert operators(profile)["gloo:recv"].highest_s > 0.6


def test_a_rank_that_computes_longer_is_the_cause_and_tops_its_operator(ranks):
    code = """
x = torch.ones(400, 400)
x @ x
until = is_late(2) + time.monotonic()
while time.monotonic() < until: x @ x
dist.barrier()
"""
    profile = profiled(ranks, code)
    assert_waited_for(profile, late=2, seconds=0.6)
    mm = operators(profile)["aten::mm"]
    assert mm.highest_rank == 2 and mm.lowest_s <= mm.median_s < mm.highest_s
    assert "computing, against their" in words(profile)


def test_operators_and_ranges_are_saved_on_the_clock_of_the_calls(ranks, tmp_path, capsys):
    code = """
with record_function("<b>mine</b>"):
    dist.all_reduce(torch.ones(3))
"""
    profiled(ranks, code)
    assert "[rank" not in "".join(capsys.readouterr())  # as kineto's own lines would be
    ranks.trace.save(tmp_path / "profile.json")
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert_slices_nest(events)
    for rank in range(3):
        own = {e["name"]: e for e in events if e["ph"] == "X" and e["args"]["rank"] == rank}
        order = ["cell", "<b>mine</b>", "all_reduce", "gloo:all_reduce"]
        assert sorted(order, key=lambda name: own[name]["ts"]) == order
        assert own["aten::ones"]["ts"] < own["all_reduce"]["ts"]
    assert repr(nbdist.load_timings(tmp_path / "profile.json")) == repr(ranks.trace)
    assert "&lt;b&gt;mine" in ranks.trace.html() and "<b>mine" not in ranks.trace.html()


def test_the_peak_is_this_cells_and_random_numbers_are_as_without_it(ranks):
    ranks.run("torch.ones(300 * 10**6 * (rank == 0), dtype=torch.uint8); import random")
    draw = "drawn = torch.rand(1).item(), random.random()"
    ranks.run(seed := "torch.manual_seed(1); random.seed(1)")
    ranks.run(draw)
    plain = ranks.pull("drawn")
    ranks.run(seed)
    profile = profiled(ranks, f"torch.ones(200 * 10**6 * (rank == 1), dtype=torch.uint8)\n{draw}")
    first, second, _ = (row.peak_cpu_bytes for row in profile.ranks)
    assert 150e6 < second - first < 250e6
    assert ranks.pull("drawn") == plain
    assert "GPU memory" not in repr(profile)


def test_a_long_cell_is_cut_short_and_says_where(ranks):
    ranks.run("from nbdist.rank.timings import profiler; most = profiler.MOST_EVENTS")
    ranks.run("profiler.MOST_EVENTS = 1000")
    code = """
x, calls, cell = torch.ones(1), 0, profiler._latest[0]
while not cell._run.limit:
    time.sleep(0.02)
    for _ in range(200): x.neg_(); calls += 1
for _ in range(200): x.neg_()
"""
    try:
        profile = profiled(ranks, code, ranks=0)
    finally:
        ranks.run("profiler.MOST_EVENTS = most")
    assert 400 < operators(profile)["aten::neg_"].calls <= ranks.pull("calls", rank=0)
    assert profile.ranks[0].seconds < profile.seconds
    assert "On rank 0 the profile covers only the first" in words(profile)


def test_a_cells_own_profiler_works_and_ends_the_profile(ranks):
    code = """
torch.ones(1).neg()
with torch.profiler.profile() as mine: torch.zeros(1)
assert mine.events()[0].name == "aten::zeros"
mine = torch.profiler.profile(); mine.start()
"""
    profile = profiled(ranks, code)
    assert "aten::neg" in operators(profile) and "aten::zeros" not in operators(profile)
    assert "torch.profiler was in use" in words(profile)
    profile = profiled(ranks, "torch.eye(1); mine.stop(); assert mine.events()")
    assert "covers nothing: torch.profiler was in use" in words(profile)
    assert "aten::eye" in operators(profiled(ranks, "torch.eye(1)"))


def test_a_receive_may_stay_open_from_one_profile_to_the_next(ranks):
    profile = profiled(ranks, "x = torch.zeros(1); work = dist.irecv(x, 0)", ranks=1)
    assert [row.rank for row in profile.ranks] == [1] and "lacks" not in repr(profile)
    code = "dist.send(torch.ones(1), 1) if rank == 0 else work.wait()"
    assert operators(profiled(ranks, code, ranks="0-1"))["gloo:recv"].highest_rank == 1
    ranks.run("assert x.item() == 1", ranks=1)


def test_a_collective_that_outlasts_its_profile_does_not_end_in_the_next(ranks):
    """An older torch would write its end into the freed events."""
    profiled(ranks, "x = torch.ones(2**24); work = dist.all_reduce(x, async_op=True)")
    profiled(ranks, "assert work.get_future().done() or torch.__version__ >= '2.14'; work.wait()")
    ranks.run("assert x[-1] == 3; del x, work")


def test_other_options_work_beside_it(ranks, capsys):
    options = {"trace": True, "check": True, "check_nan": True, "background": True}
    ranks.run("dist.all_reduce(torch.ones(1))", profile=True, **options).wait()
    said = capsys.readouterr().out
    assert said.index("Trace: 3 calls") < said.index("Profile of ranks 0-2")
    assert "include the work of --check-nan" in said
    with pytest.raises(nbdist.RankError, match="NaN"):
        profiled(ranks, "torch.zeros(1) / 0", check_nan=True)
    assert operators(ranks.trace.profile)["aten::div"].calls == 1


def test_a_cell_that_times_out_shows_who_never_came(ranks):
    with pytest.raises(nbdist.RankError, match="Timed out"):
        profiled(ranks, "time.sleep(99 * (rank == 1))\ndist.all_reduce(torch.ones(1))", timeout=3)
    assert_waited_for(ranks.trace.profile, late=1, seconds=0.6)


def test_a_cell_that_fails_is_profiled_and_rolled_back_and_a_dead_rank_is_named(ranks, tmp_path):
    ranks.restart()
    with pytest.raises(nbdist.RankError, match="rolled back"):
        profiled(ranks, "torch.eye(2); 1 / 0", atomic=True)
    assert "aten::eye" in operators(ranks.trace.profile)
    with pytest.raises(nbdist.RankError, match="Rank 2 exited"):
        profiled(ranks, "import os\nif rank == 2: os._exit(1)\ndist.barrier()")
    assert "The profile lacks rank 2, which died" in words(ranks.trace)
    set_up(ranks, tmp_path)


def test_the_magic_shows_one_output_and_the_command_saves_it(kernel, tmp_path):
    cell = kernel.run("%%distributed --profile\ndist.all_reduce(torch.ones(2) + 1)")
    [output] = cell.outputs
    assert "aten::add" in output["data"]["text/plain"] and "<table" in output["data"]["text/html"]
    kernel.run(f"%nbdist trace --save {tmp_path}/profile.json")
    assert repr(nbdist.load_timings(tmp_path / "profile.json")) == output["data"]["text/plain"]
    kernel.run(f"%nbdist trace --save {tmp_path}/profile.csv")
    assert "aten::add,operator,CPU,1," in (tmp_path / "profile.csv").read_text()


@pytest.mark.gpu
def test_on_gpus_the_wait_is_found_and_gpu_time_is_measured_or_said_to_be_missing(capsys, tmp_path):
    with nbdist.start(nproc=2, device="cuda", share_gpus=True) as gpus:
        step = "model(torch.ones(6, 48, device=device)).sum().backward(); dist.barrier()"
        set_up(gpus, tmp_path)
        gpus.run(f"{MODELS['DDP'].replace('layers()', 'layers().to(device)')}\n{step}")
        capsys.readouterr()
        code = "torch.empty(10**8 * rank, dtype=torch.uint8, device=device)\n"
        code += f"time.sleep(is_late(1))\n{step}"
        profile = profiled(gpus, code)
        assert "[rank" not in "".join(capsys.readouterr())
        assert_waited_for(profile, late=1, seconds=0.6)
        assert profile.ranks[0].peak_gpu_bytes < 10**8 < profile.ranks[1].peak_gpu_bytes
        assert "aten::mm" in operators(profile)  # from autograd's thread
        on_gpu = [row for row in profile.operators if row.device == "GPU"]
        assert all(row.highest_s > 0 for row in on_gpu)
        assert bool(on_gpu) != ("GPU time was not measured on ranks 0-1" in words(profile))

        gpus.run("from nbdist.rank.timings import profiler; profiler.MOST_EVENTS = 0")
        # An older CUPTI bears the test bed's driver, so there it is started, paused and stopped.
        gpus.run("threads = profiler.cuda_threads")
        gpus.run("if torch.version.cuda < '13.2': threads.can_be_profiled = lambda: True")
        capsys.readouterr()
        hang = f"{step}\ntime.sleep(0.3)\nif rank: dist.all_reduce(torch.ones(1, device=device))"
        with pytest.raises(nbdist.RankError, match="all_reduce"):
            profiled(gpus, hang)
        assert "covers only the first" in words(gpus.trace)
        assert "[rank" not in capsys.readouterr().out
        gpus.run(step)
