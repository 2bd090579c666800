"""Idle threads of libraries leave verdicts on, wherever they lie. Those that may act do not."""

import shutil

import pytest
from hanging import assert_sums_are_right, failure, open_gate, run_until_waited

# Only a verdict that knows all threads to be harmless can tell of this.
RING = "dist.recv(x, (rank + 1) % 3); x.tolist()"
VERDICT = "which rank 0 will never match: it waits in recv"

COMMON = """
import concurrent.futures, logging.handlers, multiprocessing, queue, threading
import fsspec.asyn, tqdm
bar = tqdm.tqdm(total=9, disable=False, file=open(os.devnull, "w"))
listener = logging.handlers.QueueListener(queue.Queue(), logging.NullHandler()); listener.start()
threads = concurrent.futures.ThreadPoolExecutor(); threads.submit(int).result()
feeder = multiprocessing.Queue(); feeder.put(1)
fsspec.asyn.get_loop()
flush = threading.Timer(999, listener.stop); flush.daemon = True; flush.start()
assert threading.active_count() >= 8
"""


def test_idle_threads_of_common_libraries_leave_verdicts_on(ranks):
    ranks.run(COMMON)
    assert VERDICT in failure(ranks, RING)
    ranks.run("listener.stop(); flush.cancel(); bar.close()")


# As TensorBoard's writer, it holds objects and waits for records. It also knows of torch, so that
# nothing but its origin can tell it from code of the user's that communicates.
LIBRARY = """
import queue, threading, torch
__version__ = "1.0"
class Writer(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.records = queue.Queue()
        self.start()
    def run(self):
        while True:
            try: torch.save(self.records.get(timeout=0.2), "/dev/null")
            except queue.Empty: pass
"""


def install(folder, name, source=LIBRARY, recorded=True):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(source)
    if recorded:
        (folder / f"{name}-1.0.dist-info").mkdir()
        (folder / f"{name}-1.0.dist-info/RECORD").write_text(f"{name}/__init__.py,,\n")
    return folder


def test_a_library_is_known_wherever_it_lies(ranks, tmp_path):
    zipped = shutil.make_archive(tmp_path / "all", "zip", install(tmp_path / "zip", "in_zip"))
    plain = LIBRARY.replace(", torch", "").replace("torch.save", "print")
    paths = {
        "in_target": install(tmp_path / "target", "in_target"),
        "in_zip": zipped,
        "neptune": install(tmp_path / "checkout", "neptune", recorded=False),
        "vendored": install(tmp_path / "vendor", "vendored", plain, recorded=False),
    }
    ranks.push(paths={name: str(path) for name, path in paths.items()})
    ranks.run("sys.path += paths.values()\nfor name in paths: __import__(name).Writer()")
    assert VERDICT in failure(ranks, RING)


MODULE = """
import threading, time
class Runner(threading.Thread):
    def __init__(self, go, job):
        super().__init__()
        self.go, self.job = go, job
    def run(self):
        while not self.go(): time.sleep(0.05)
        self.job()
"""
LATE = {
    "a module of the user's beside a library": "import mine; mine.Runner(go, join).start()",
    "a job queued in a pool": (
        "pool = concurrent.futures.ThreadPoolExecutor(1)\n"
        "  pool.submit(os.system, f'until [ -e {gate} ]; do sleep 1; done'); pool.submit(join)"
    ),
    "a task on another thread's loop": (
        "threading.Thread(target=asyncio.run, args=[late()]).start()"
    ),
    "a task left on the cell's loop": "task = asyncio.get_event_loop().create_task(late())",
}


@pytest.mark.parametrize("start", LATE.values(), ids=LATE)
def test_work_that_will_yet_join_gets_no_verdict(ranks, tmp_path, start):
    gate = open_gate(ranks, tmp_path)
    (install(tmp_path / "target", "beside") / "mine.py").write_text(MODULE)
    ranks.run(
        f"import asyncio, concurrent.futures; sys.path.append({str(tmp_path / 'target')!r})\n"
        "def join(): dist.barrier(device_ids=[device.index] if device.type == 'cuda' else None)\n"
        "async def late():\n    while not go(): await asyncio.sleep(0.05)\n    join()"
    )
    said = run_until_waited(ranks, f"if rank == 1:\n  {start}\nelse: join()", gate.touch)
    assert "on rank 1 could still communicate" in said
    assert_sums_are_right(ranks)
