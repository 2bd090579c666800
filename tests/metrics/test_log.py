"""`nbdist.log` on real ranks, in a kernel and in scripts."""

import math
import subprocess
import sys

import pytest
from live_kernel import wait_until

import nbdist


def points(cluster, name, rank=0):
    return [(step, value) for r, step, n, value in cluster.metrics if (r, n) == (rank, name)]


def waiting_for(path):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)"


@pytest.mark.everyday
def test_points_go_on_over_cells_until_they_are_cleared(cluster, capsys):
    cluster.run("""import nbdist, numpy, weakref
w = torch.ones(1, requires_grad=True)
state, total = torch.get_rng_state(), torch.zeros(())
for i in range(3):
    loss = (w * (rank + i)).sum()
    total += 1
    nbdist.log({"train/loss": loss}, total=total, lr=numpy.float32(0.5), n=i)
graph = weakref.ref(loss)
del loss
assert graph() is None and torch.equal(state, torch.get_rng_state())""")
    assert "train/loss" in capsys.readouterr().out
    cluster.run("nbdist.log(total=7); nbdist.log(total=8, step=10); nbdist.log(total=9)")
    said = capsys.readouterr().out
    assert "0 to 11" in said and "train/loss" not in said
    cluster.run("pass")
    assert capsys.readouterr().out == ""
    assert points(cluster, "train/loss", 2) == [(0, 2), (1, 3), (2, 4)]
    assert points(cluster, "total") == [(0, 1), (1, 2), (2, 3), (3, 7), (10, 8), (11, 9)]
    assert cluster.metrics.to_pandas().shape == (45, 4)

    cluster.metrics.clear()
    cluster.run("nbdist.log(total=1)")
    assert list(cluster.metrics) == [(rank, 0, "total", 1) for rank in range(3)]
    cluster.restart()
    assert list(cluster.metrics) == []


def test_a_dead_ranks_points_stay_and_its_replacement_goes_on_with_the_others(cluster, tmp_path):
    code = f"import nbdist\nfor i in range(5): nbdist.log(x=i)\n{waiting_for(tmp_path / 'go')}"
    job = cluster.run(f"{code}\nif rank == 1: os._exit(1)", background=True)
    wait_until(lambda: len(cluster.metrics) == 15)
    (tmp_path / "go").touch()
    with pytest.raises(nbdist.RankError):
        job.wait()
    cluster.run("import nbdist; nbdist.log(x=5)")
    with pytest.raises(nbdist.RankError, match="rolled back"):
        cluster.run("nbdist.log(x=6); 1 / 0", atomic=True)
    cluster.run("nbdist.log(x=7)")
    assert points(cluster, "x", 1) == points(cluster, "x", 0) == [(i, i) for i in range(8)]


def test_bad_input_is_refused_whole_with_its_cause(cluster):
    cluster.run(
        """import nbdist, pytest
from nbdist import log
for call, cause in [
    (lambda: log(), "no values"),
    (lambda: log(0.5), "without a name"),
    (lambda: log(ok=1, x=torch.ones(2)), r"'x'.*shape \\[2\\]"),
    (lambda: log(ok=1, x=torch.tensor(1j)), "one real number"),
    (lambda: log(ok=1, x="0.5"), "a str for 'x'"),
    (lambda: log(x=None), "NoneType"),
    (lambda: log(x=1, step=0.5), "whole number"),
    (lambda: log(x=1, step=float("nan")), "whole number"),
    (lambda: log(x=1, step=10**30), "15 digits"),
    (lambda: log(x=1, step="3"), "a str as its step"),
    (lambda: log({"x": 1}, x=2), "'x' both"),
    (lambda: log({"ok": 1, 3: 1}), "name 3"),
    (lambda: log({"a\\nb": 1}), "one line"),
    (lambda: log({f"n{i}": 1 for i in range(300)}), "256 different names"),
]:
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
loader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: log(x=1))
with pytest.raises(Exception, match="log it on the rank"):
    list(loader)
log({"step": torch.tensor(4), "good": True})""",
        ranks=[0],
    )
    assert list(cluster.metrics) == [(0, 4, "good", 1)]


def test_dtensors_start_no_collective_and_a_partial_one_is_named_so(cluster):
    cluster.run("""import nbdist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
mesh = dist.init_device_mesh("cpu", (3,))
part = DTensor.from_local(torch.tensor(rank + 1.0), mesh, [Partial()])
whole = part.redistribute(placements=[Replicate()], async_op=True)
one = distribute_tensor(torch.tensor([5.0]), mesh, [Shard(0)])""")
    cluster.run("nbdist.log(part=part, whole=whole, one=one)", ranks=[1], timeout=60)
    assert list(cluster.metrics) == [(1, 0, "part (partial)", 2), (1, 0, "whole", 6)]
    assert "full_tensor" in repr(cluster.metrics)


def test_it_works_from_threads_and_in_a_compiled_step_without_recompiling(cluster):
    cluster.run(
        """import nbdist, threading
def work():
    for _ in range(20_000): nbdist.log(t=1.0)
threads = [threading.Thread(target=work) for _ in range(4)]
for each in threads: each.start()
for each in threads: each.join()

graphs = []
@torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
def step(x):
    loss = (x * 2).sum()
    nbdist.log(loss=loss)
    return loss + 1
for i in range(12): step(torch.tensor([float(i)]))
assert len(graphs) == 2, graphs""",
        ranks=[0],
    )
    assert [step for step, _ in points(cluster, "t")] == list(range(80_000))
    assert points(cluster, "loss") == [(i, 2 * i) for i in range(12)]


def charts(cell):
    data = (each.get("data", {}) for each in cell.outputs)
    return [each for each in data if "nbdist-figure" in each.get("text/html", "")]


def test_a_cell_shows_its_chart_live_and_saves_it_once_however_it_ends(kernel, tmp_path):
    logging = "import nbdist; nbdist.log(loss=float('nan') if rank == 1 else 1.0)"
    cell = kernel.begin(f"%%distributed\n{logging}\n{waiting_for(tmp_path / 'never')}")
    kernel.follow(cell, charts)
    kernel.interrupt()
    (chart,) = charts(kernel.finish(cell))
    assert "loss is NaN on rank 1 at step 0" in chart["text/plain"]
    assert chart["image/svg+xml"].startswith("<svg")

    (chart,) = charts(kernel.fail("%%distributed --show none\nnbdist.log(loss=2.0); 1 / 0"))
    assert "0 to 1" in chart["text/plain"]
    background = kernel.run("%%distributed --background\nnbdist.log(loss=3.0)")
    kernel.run("%nbdist wait")
    assert "0 to 2" in charts(background)[0]["text/plain"]
    assert len(charts(kernel.run("import nbdist; nbdist.current().metrics"))) == 1
    assert "%%distributed" in kernel.fail("nbdist.log(loss=1.0)").error


def test_a_plain_script_prints_its_first_nan_and_its_last_values_without_torch():
    script = """import nbdist, sys
for i in range(1000): nbdist.log(loss=float("nan") if i in (5, 6) else i / 2, lr=0.1)
assert "torch" not in sys.modules"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert lines.count("[rank 0] loss is NaN at step 5, for the first time") == 1
    assert lines[-1] == "[rank 0] step 999: loss 499.5, lr 0.1"
    assert len(lines) < 10


@pytest.fixture(scope="module")
def gpus():
    with nbdist.start(nproc=2, device="cuda", share_gpus=True) as cluster:
        cluster.run("import nbdist; x = torch.ones((), device=device); dist.all_reduce(x)")
        yield cluster


@pytest.mark.gpu
def test_it_returns_while_the_stream_is_blocked_and_keeps_each_value(gpus, tmp_path):
    gpus.run("""
kinds = [torch.float32, torch.bfloat16, torch.int64, torch.float64]
values = {str(kind): torch.ones(1, dtype=kind, device=device) for kind in kinds}
with torch.inference_mode():
    nbdist.log(values, nan=x * float("nan"))
    for each in values.values(): each += 0  # a kernel's first launch may wait""")
    gpus.run(
        f"""
if rank == 1:
    exec({waiting_for(tmp_path / "logged")!r})
dist.all_reduce(x)  # rank 0's stream waits here until it has logged
for i in range(3):
    for each in values.values(): each += 1
    nbdist.log(values)
    nbdist.log(mixed=values["torch.float32"]); nbdist.log(mixed=0.5)
if rank == 0:
    assert not torch.cuda.current_stream().query()
    open({str(tmp_path / "logged")!r}, "w").close()
torch.cuda._sleep(3 * 10**8)
nbdist.log(late=x)""",
        timeout=60,
    )
    for kind in ("float32", "bfloat16", "int64", "float64"):
        assert points(gpus, f"torch.{kind}") == [(i, i + 1) for i in range(4)]
    assert points(gpus, "mixed") == list(enumerate([2, 0.5, 3, 0.5, 4, 0.5]))
    assert points(gpus, "late") == [(0, 4)]
    assert math.isnan(points(gpus, "nan")[0][1])


@pytest.mark.gpu
def test_dtensors_on_the_gpu_and_a_stream_that_outlasts_the_cell(gpus):
    gpus.run("""
from torch.distributed.tensor import DTensor, Partial
mesh = dist.init_device_mesh("cuda", (2,))
w = torch.tensor(rank + 1.0, device=device, requires_grad=True)
part = DTensor.from_local(w * 2, mesh, [Partial()])
nbdist.log(part=part, whole=part.full_tensor())
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda._sleep(3 * 10**8)
    nbdist.log(aside=torch.full((), 7.0, device=device))""")
    found = [points(gpus, name, 1) for name in ("part (partial)", "whole", "aside")]
    assert found == [[(0, 4)], [(0, 6)], [(0, 7)]]


@pytest.mark.gpu
def test_a_value_behind_a_hung_collective_holds_up_neither_the_heal_nor_other_names(gpus):
    with pytest.raises(nbdist.RankError, match="all_reduce"):
        gpus.run("if rank == 0: dist.all_reduce(x)\nnbdist.log(stuck=x, lr=0.1)", timeout=60)
    gpus.run("x.fill_(1); dist.all_reduce(x); nbdist.log(stuck=x)")
    assert points(gpus, "lr") == [(0, 0.1)]
    assert points(gpus, "stuck")[-1] == points(gpus, "stuck", 1)[-1] == (1, 2)
