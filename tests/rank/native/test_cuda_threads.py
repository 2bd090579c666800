import subprocess
import sys

# One thread spins in C, as it would in CUDA, on the same core as the one that samples it.
SAMPLER = """
import ctypes, os, threading, types
from nbdist.rank.native import cuda_threads

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
libc, lock, enrolled = ctypes.CDLL(None), ctypes.byref(ctypes.c_int()), threading.Event()
libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)

def spin():
    cuda_threads.enrol(), enrolled.set(), libc.pthread_spin_lock(lock)

assert cuda_threads._has_signal()
(thread := threading.Thread(target=spin)).start()
enrolled.wait()
stack = cuda_threads._stacks[thread.ident][2]

# The thread gives up the core inside its handler, as it may have to on a busy machine.
handler = ctypes.cast(libc.sched_yield, ctypes.c_void_p).value
action = cuda_threads._Action(handler=handler, flags=cuda_threads._SA_ONSTACK)
libc.sigaction(cuda_threads._signal(), ctypes.byref(action), None)
cuda_threads._libc = types.SimpleNamespace(usleep=lambda _: os.sched_yield())
samples = [cuda_threads._sample(thread.ident, stack) for _ in range(50)]
os._exit(not any(sample and sample[0] for sample in samples))
"""


def test_sampling_a_thread_that_is_still_in_the_last_signal_does_not_crash_it():
    assert subprocess.run([sys.executable, "-c", SAMPLER]).returncode == 0
