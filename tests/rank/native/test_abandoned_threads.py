"""What a call that was given up leaves behind."""

ABANDON = """
import cProfile, threading
from nbdist.errors import CommAborted
from nbdist.rank.native import cuda_threads

began, gate, went_on = [], threading.Event(), []

def stuck():
    began.append(threading.current_thread())
    gate.wait()
    went_on.append(True)

try:
    cuda_threads.run_unless(lambda: bool(began), stuck)
except CommAborted:
    pass
cProfile.Profile().runcall(lambda: None)
gate.set()
began[0].join()
assert not went_on
"""


def test_a_profiler_runs_beside_an_abandoned_call_which_ends_when_it_wakes(cluster):
    cluster.run(ABANDON, timeout=60)
