"""--trace on real ranks."""

import json
from xml.etree import ElementTree

import pytest

import nbdist
from nbdist.text.svg import COLOURS
from nbdist.timings.tracing import stragglers

TRAINING = """\
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(50, 10))
for step in range(4):
    time.sleep(pause * (rank == 1))
    model(torch.full((2, 50), step + rank / 7)).square().sum().backward()
gradient = model.module.weight.grad.tolist()
"""
HOOKS = """
def hooks():
    methods = [vars(dist.ProcessGroup)[name] for name in ("send", "recv", "recv_anysource")]
    kernels = torch._C._dispatch_dump("c10d::allreduce_")
    return [*map(id, methods), id(vars(dist.Work)["wait"]), kernels]
"""
CALLS = {
    "send": "dist.send(torch.ones(1), 1, tag={})",
    "isend": "dist.isend(torch.ones(1), 1, tag={})",
    "recv": "dist.recv(torch.ones(1), 0, tag={})",
    "irecv": "dist.irecv(torch.ones(1), 0, tag={})",
    "any": "dist.irecv(torch.ones(1), tag={})",
    "wait": "held[{}].wait()",
}


def traced(cluster, code, **options):
    cluster.run(code, trace=True, **options)
    return cluster.trace


def test_ddp_is_traced_to_its_line_with_its_straggler_and_trains_the_same(cluster):
    cluster.run("import time; pause = 0")
    cluster.run(TRAINING)
    untraced = cluster.pull("gradient")
    cluster.push(pause=0.5)
    trace = traced(cluster, TRAINING, check=True)
    assert cluster.pull("gradient") == untraced
    [row] = [row for row in trace.rows if row.op == "all_reduce"]
    assert (row.line, row.calls, row.bytes, row.ranks) == (5, 12, 12 * 510 * 4, (0, 1, 2))
    assert row.source.endswith("backward()")
    assert trace.straggler.rank == 1
    assert all(1.4 < trace.straggler.waits_s[rank] < trace.seconds for rank in (0, 2))
    assert "Rank 1 is the straggler: ranks 0,2 waited" in repr(trace)


def test_the_first_call_is_apart_from_the_later_ones(cluster):
    code = "import time\nfor i in range(5):\n time.sleep(i == rank == 0)\n dist.barrier()"
    [row] = traced(cluster, code).rows
    assert row.first_s > 0.7 > row.longest_s >= row.mean_s


def test_it_tells_who_sent_how_much_to_whom(cluster):
    trace = traced(
        cluster,
        """
pair = dist.new_group([1, 2])
x, y = torch.ones(100), torch.ones(100)
ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, y, (rank - 1) % 3)]
for work in dist.batch_isend_irecv(ring): work.wait()
if rank == 2: dist.send(x[:10], 1, group=pair, tag=7)
if rank == 1: dist.recv(y[:10], group=pair, tag=7)
if rank: dist.broadcast(x, 1, group=pair)
dist.reduce(x[:5], 0)
dist.all_to_all_single(y[: 3 * rank], x[:3], [rank] * 3, [0, 1, 2], async_op=True).wait()
""",
    )
    assert trace.sent == {(0, 1): 400, (1, 2): 400, (2, 0): 400, (2, 1): 40}
    assert trace.shared == {(0, 1): 4, (0, 2): 8, (1, 0): 20, (1, 2): 408, (2, 0): 20, (2, 1): 4}
    assert not any(recording.unfinished for recording in trace.recordings)
    assert "Bytes in sends" in ElementTree.fromstring(trace.svg()).itertext()


def test_every_kind_of_collective_is_seen_to_its_end(cluster):
    trace = traced(
        cluster,
        """
import torch.distributed._functional_collectives as functional
x, parts = torch.ones(3), [torch.ones(3) for _ in range(3)]
dist.all_gather(parts, x)
dist.all_gather_object([None] * 3, rank)
dist.reduce_scatter(x, parts)
dist.gather(x, parts if rank == 0 else None, 0)
dist.scatter(x, parts if rank == 0 else None, 0)
dist.monitored_barrier()
dist.all_reduce(x.to_sparse())
with torch.inference_mode(): dist.broadcast(torch.ones(1), 0)
total = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()
""",
    )
    assert cluster.pull("total") == [3, 3, 3]
    assert {row.line for row in trace.rows} == set(range(3, 12))
    assert all(row.first_s is not None and row.ranks == (0, 1, 2) for row in trace.rows)


def test_the_head_of_a_chain_is_the_straggler_and_not_the_rank_that_passes_its_data_on(cluster):
    code = """
import time
x = torch.ones(1)
dist.recv(x, rank - 1) if rank else time.sleep(1)
if rank < 2: dist.send(x, rank + 1)
"""
    trace = traced(cluster, code)
    assert trace.straggler.rank == 0
    assert trace.straggler.waits_s[2] > trace.straggler.waits_s[1] / 2


def test_a_rank_is_not_blamed_for_the_time_that_its_data_is_on_the_way(cluster):
    code = """
x, small = torch.empty(2**24), torch.ones(1)
if rank == 0: dist.send(x, 1)
if rank == 1: dist.recv(x, 0), dist.send(small, 2)
if rank == 2: dist.recv(small, 1)
"""
    trace = traced(cluster, code)
    receive, _ = trace.recordings[1].spans
    blamed = [wait for wait in trace.waits if wait.culprit == 1]
    assert all(wait.end <= receive.waits_from or wait.start >= receive.end for wait in blamed)


def test_ranks_that_take_turns_to_be_late_have_no_straggler(cluster):
    code = "import time\nfor i in range(6):\n time.sleep(0.3 * (i % 3 == rank))\n dist.barrier()"
    trace = traced(cluster, f"dist.barrier()\n{code}")
    assert trace.straggler is None
    assert "no one straggler" in repr(trace)


def test_work_that_overlaps_a_collective_is_not_waiting(cluster):
    code = """
import time
dist.barrier()
time.sleep(rank == 1)
work = dist.all_reduce(torch.ones(1), async_op=True)
time.sleep(pause * (rank != 1))
work.wait()
"""
    cluster.push(pause=2)
    trace = traced(cluster, code)
    assert [wait for wait in trace.waits if wait.origin.op == "all_reduce"] == []
    assert not any(recording.unfinished for recording in trace.recordings)
    cluster.push(pause=0)
    assert traced(cluster, code).straggler.rank == 1


@pytest.mark.parametrize("hook", ["None", "default_hooks.allreduce_hook"])
def test_a_backward_pass_that_goes_on_beside_its_buckets_is_not_waiting(cluster, hook):
    cluster.run(f"""
import time
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(2)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
if {hook}: model.register_comm_hook(None, {hook})
def step(before, between):
    pause = layers[0].weight.register_hook(lambda _: time.sleep(between))
    loss = model(torch.ones(600)).sum()
    dist.barrier()
    time.sleep(before)
    loss.backward()
    pause.remove()
step(0, 0), step(0, 0)
""")
    # Rank 1 is late for the first bucket, which holds nobody up, and rank 2 for the second.
    trace = traced(cluster, "for _ in range(2): step(0.6 * (rank == 1), [0.7, 0, 1.1][rank])")
    assert trace.straggler.rank == 2
    buckets = [span for span in trace.recordings[0].spans if span.origin.op == "all_reduce"]
    _, second, _, fourth = sorted(span.start for span in buckets)
    waits = [wait for wait in trace.waits if wait.rank == 0 and wait.origin.op == "all_reduce"]
    assert [(wait.culprit, wait.start) for wait in waits] == [(2, second), (2, fourth)]


def test_tracing_a_backward_pass_keeps_none_of_its_tensors(cluster):
    code = """
import gc, weakref
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
gc.disable()
loss = model(torch.ones(2)).sum()
loss.backward()
loss = weakref.ref(loss)
freed = loss() is None
"""
    assert any(span.backward for span in traced(cluster, code).recordings[0].spans)
    assert cluster.pull("freed") == [True] * 3


def pairs_of_lines(trace):
    """The line of each send, and that of its receive."""
    found = [
        {span.origin.op: span.origin.line for _, span in present}
        for present in stragglers.partners(trace.recordings)
    ]
    return sorted((each["send"], each["recv"]) for each in found if len(each) == 2)


@pytest.mark.parametrize(
    ("left_open", "sender", "receiver", "pairs"),
    [
        ("irecv 0", "send 0; send 0", "recv 0", [(2, 3)]),
        ("isend 0", "send 0", "recv 0; recv 0", [(1, 3)]),
        ("irecv 0", "send 0; send 0", "recv 0; irecv 0", [(2, 3)]),  # as when prefetching
        ("isend 0", "send 0; isend 0", "recv 0; recv 0", [(1, 4)]),
        ("irecv 7", "send 0; send 7; send 7", "recv 0; recv 7", [(1, 4), (3, 5)]),
        ("irecv 7", "send 0; send 0", "recv 0; recv 0", [(1, 3), (2, 4)]),
        ("any 0", "send 0; send 0", "recv 0", [(2, 3)]),
        ("", "send 0; send 0", "any 0; recv 0; wait 0", [(1, 3), (2, 4)]),
    ],
)
def test_sends_meet_their_receives_whatever_is_open(cluster, left_open, sender, receiver, pairs):
    def code(calls):
        return "\n".join(
            f"if rank == {int('send' not in call)}: held.append({CALLS[call].format(tag)})"
            for call, tag in (each.split() for each in calls.split(";") if each)
        )

    cluster.run(f"held = []\n{code(left_open)}")
    assert pairs_of_lines(traced(cluster, code(f"{sender};{receiver}"))) == pairs


def test_a_collective_left_open_shifts_nothing_and_the_wait_for_it_is_shown(cluster):
    cluster.run("import time; old = dist.all_reduce(torch.ones(1), async_op=True)")
    code = """\
old.wait()
time.sleep(rank == 2)
new = dist.group.WORLD.allreduce([torch.ones(1)])
new.wait(), new.wait()
"""
    trace = traced(cluster, code)
    assert {(row.op, row.line) for row in trace.rows} == {("wait", 1), ("all_reduce", 3)}
    assert trace.straggler.rank == 2
    assert "ranks 0-2 waited for calls that an earlier cell began" in trace.document().findings[0]


def test_a_receive_from_any_source_is_put_down_to_its_sender(cluster, capsys):
    code = """
import time
x, pair = torch.ones(1), dist.new_group([0, 2])
if rank == 1: dist.send(x, 0)
if rank == 2: time.sleep(1), dist.send(x, 0, group=pair)
if rank == 0: dist.recv(x), dist.irecv(x, group=pair).wait()
"""
    trace = traced(cluster, code)
    assert [span.peer for span in trace.recordings[0].spans] == [1, 2]
    assert trace.straggler.rank == 2
    assert "Warning" not in capsys.readouterr().out


def test_a_receive_that_stays_open_does_not_hide_the_calls_within_it(cluster):
    code = """
if rank == 0: work = dist.irecv(torch.ones(1), 1)
dist.barrier()
if rank == 1: dist.send(torch.ones(1), 0)
if rank == 0: work.wait()
"""
    paths = ElementTree.fromstring(traced(cluster, code).svg()).findall("{*}path")
    barrier, recv = COLOURS[:2]
    assert [path.get("stroke") for path in paths[:2]] == [recv, barrier]


def test_a_long_loop_keeps_its_ends_and_counts_every_call(cluster):
    code = """
alone, _ = dist.new_subgroups(1)
x = torch.ones(1)
if rank == 0:
    for _ in range(12_000): dist.all_reduce(x, group=alone)
"""
    trace = traced(cluster, code)
    assert [(row.calls, row.bytes) for row in trace.rows] == [(12_000, 48_000)]
    numbers = {span.number for span in trace.recordings[0].spans}
    assert len(numbers) == 10_000 and {1, 12_000} <= numbers
    assert "leave out 2,000 calls" in repr(trace)
    assert "first and last 5,000 calls" in trace.document().findings[0]
    assert len(trace.svg()) < 50_000


def test_a_cell_that_hangs_keeps_its_verdict_and_its_trace_and_leaves_no_hook(cluster):
    cluster.run(f"{HOOKS}before = hooks()")
    with pytest.raises(nbdist.RankError, match="recv"):
        cluster.run("dist.barrier()\nif rank: dist.recv(torch.ones(1), 0)", trace=True)
    assert {row.op: row.calls for row in cluster.trace.rows} == {"barrier": 3, "recv": 2}
    assert "No end was seen for 2 calls" in repr(cluster.trace)
    cluster.run("assert hooks() == before; dist.barrier()")


def test_a_receive_may_stay_open_past_the_cell(cluster):
    trace = traced(cluster, "x = torch.zeros(1); work = dist.irecv(x, 0)", ranks=1)
    assert [recording.rank for recording in trace.recordings] == [1]
    cluster.run("dist.send(torch.ones(1), 1) if rank == 0 else work.wait()", ranks="0-1")
    assert cluster.pull("x", rank=1).item() == 1


def test_the_file_for_perfetto_has_overlapping_calls_on_tracks_of_their_own(cluster, tmp_path):
    code = """
if rank == 0:
    for work in [dist.irecv(torch.ones(1), peer) for peer in (1, 2)]: work.wait()
else:
    dist.send(torch.ones(1), 0)
"""
    traced(cluster, code).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (event for event in events if event["name"] == "recv")
    assert first["pid"] == second["pid"] and first["tid"] != second["tid"]
    assert first["ph"] == "X" and first["ts"] < second["ts"] < first["ts"] + first["dur"]
    assert (first["args"]["bytes"], first["args"]["peer"]) == (4, 1)
    named = [(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"]
    assert set(named) == {(event["pid"], event["tid"]) for event in events if event["ph"] == "X"}
    assert len({tid for _, tid in named}) == len(named)


def test_the_magic_shows_the_trace_after_the_output_and_saves_it(kernel, tmp_path):
    cell = kernel.run("%%distributed --trace\ndist.barrier()  # <b>\nprint('done')")
    assert cell.text.index("done") < cell.text.index("Trace: 3 calls on ranks 0-2")
    assert "# &lt;b&gt;" in cell.outputs[-1]["data"]["text/html"]
    kernel.run(f"%nbdist trace --save {tmp_path}/trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["format"] == 1
    assert "no send, receive or collective" in kernel.run("%%distributed --trace\npass").text


def test_a_background_cell_is_traced_too(cluster, capsys):
    cluster.run("dist.barrier()", trace=True, background=True).wait()
    assert "Trace: 3 calls" in capsys.readouterr().out
