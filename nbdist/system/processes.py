"""Starting our own Python processes, and making sure that none is left behind."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5.0

# By which a scheduler says that the end is near. With --autosave, our processes outlast them.
WARNINGS = (signal.SIGTERM, signal.SIGUSR1)

# Loads this very copy of nbdist where it can be seen, so that another Python need not have it,
# and keeps the working folder off the path, so that a user's queue.py cannot shadow Python's.
_BOOT = """\
import sys
sys.path[:] = [p for p in sys.path if p]
import importlib.util as u, os
init, module = sys.argv[1:3]
del sys.argv[1:3]
if os.path.exists(init):
    spec = u.spec_from_file_location('nbdist', init)
    sys.modules['nbdist'] = u.module_from_spec(spec)
    spec.loader.exec_module(sys.modules['nbdist'])
__import__(module, fromlist=['main']).main()
"""


def python_command(python: str, module: str, *arguments: str) -> list[str]:
    """The command that calls `main()` in a module of ours."""
    init = Path(__file__).parents[1] / "__init__.py"
    return [python, "-c", f"exec({_BOOT!r}, {{}})", str(init), module, *arguments]


def start_logged(
    command: Sequence[str], log: str | Path, folder: str, environ: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, with a pipe for its input."""
    with open(log, "wb") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environ,
            start_new_session=True,
        )


def _prctl(option: int, value: int) -> int:
    if sys.platform != "linux":
        return 0
    import ctypes

    return int(ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0))


def interrupt_main_thread(pid: int) -> None:
    """Another thread could take a signal to the whole process, and the main one sleep on."""
    import ctypes

    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # Linux, with glibc 2.30 or later
    if tgkill is None or tgkill(pid, pid, int(signal.SIGINT)):
        os.kill(pid, signal.SIGINT)


def set_timer_slack(nanoseconds: int) -> int:
    """How late this thread's timeouts may come. Gives the value that held before."""
    before = max(0, _prctl(_PR_GET_TIMERSLACK, 0))
    _prctl(_PR_SET_TIMERSLACK, nanoseconds)
    return before


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans(adopt: bool = True) -> None:
    """Keep descendants that lose their parent, daemons too, below this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def allow_many_descriptors() -> None:
    """The agent needs two for each rank, and the store and gloo one for each peer."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def use_all_cpus_of(pid: int) -> None:
    """Undo an inherited binding: OpenMP may have tied that process's main thread to one core."""
    with contextlib.suppress(AttributeError, OSError):
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        os.sched_setaffinity(0, set().union(*map(os.sched_getaffinity, threads)))


def kill_descendants(pid: int | None = None) -> None:
    """Kill all that runs below a process, by default this one, and wait until it is gone."""
    import psutil

    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        found = False
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    # A zombie with threads is still exiting, and holds its ports and its GPU.
                    if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        process.kill()
                        found = True
        if not found:
            return
        time.sleep(0.002)


def reap_children() -> list[tuple[int, int]]:
    """Collect the children that have ended: each one's id and status."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((found[0], os.waitstatus_to_exitcode(found[1])))
    return ended


def birth_of(pid: int) -> str | None:
    """What tells a process from later ones with its id. None once it has ended."""
    if sys.platform != "linux":
        import psutil

        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                return str(process.create_time())
        return None
    # Ticks since boot: unlike a time of day, they do not move when the clock is set.
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in b"ZX" else fields[18].decode()


def describe_exit(status: int | None) -> str:
    """`was killed by SIGKILL`, or `exited with status 3`."""
    if status is None:
        return "ended"
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def log_tail(path: str | os.PathLike[str], lines: int = 15) -> str:
    """The end of a log, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return "\n".join(log.read().decode(errors="replace").rstrip().splitlines()[-lines:])
    except OSError:
        return ""


def with_log(message: str, log: str) -> str:
    """A message followed by the end of a log, if that has anything."""
    indented = "".join(f"\n    {line}" for line in log.splitlines())
    return f"{message}\nThe end of its log:{indented}" if log else message
