"""Reading the stack of a thread that keeps running."""

import subprocess
import sys

# Collections are frequent, and let go of the GIL as they do when they free a tensor.
WALK = """
import gc, threading, time
from nbdist.rank import call_stack

def walk():
    kept = []
    gc.callbacks.append(lambda *_: threading.current_thread() is walker and time.sleep(0.0001))
    for _ in range(200):
        for frame in call_stack.outwards(call_stack.main_frame()):
            kept.append([frame, frame.f_code.co_name, frame.f_lineno])
    print("walked", gc.isenabled())

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def wide(*values):
    a = b = c = d = e = f = g = h = i = j = k = l = m = n = o = p = q = r = s = t = values
    descend(0)

gc.set_threshold(1)
walker = threading.Thread(target=walk)
walker.start()
while walker.is_alive():
    descend(3), wide(), wide()
"""


def test_a_collection_during_the_walk_corrupts_no_frame():
    ran = subprocess.run([sys.executable, "-c", WALK], capture_output=True, text=True, timeout=100)
    assert (ran.returncode, ran.stdout) == (0, "walked True\n"), ran.stderr
