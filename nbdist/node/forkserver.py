"""The fork server: it imports torch once, and forks a node's ranks and store.

It has one thread and no network, and never touches a GPU, which keeps it safe to fork. The agent
asks for a child by sending one byte, the role, with the child's descriptors attached.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

from nbdist.protocol import transport
from nbdist.protocol.events import Runtime
from nbdist.system import nccl_settings, processes

RANK, STORE, CHECK = b"r", b"s", b"c"
OUTLAST, SUCCUMB = b"o", b"u"  # what it and its later children do at `processes.WARNINGS`


def main() -> None:
    """Also where a child starts that `_spawn` has made."""
    scratch, imports, *rest = sys.argv[1:]
    preload, import_path = json.loads(imports)
    if len(rest) == 1:
        _serve(socket.socket(fileno=int(rest[0])), scratch, preload, import_path)
    native_decision, role, *descriptors = rest
    if role.encode() == RANK:
        _warm_up(scratch, preload, import_path, native_decision)
        gc.enable()
    _become(role.encode(), [int(descriptor) for descriptor in descriptors])


def _serve(
    agent: socket.socket, scratch: str, preload: list[str], import_path: list[str]
) -> NoReturn:
    agent.set_inheritable(False)
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: _leave(scratch))
    processes.signal_on_parent_death(signal.SIGTERM)
    _warm_up(scratch, preload, import_path)
    runtime = _describe_runtime()
    files = _module_times()
    gc.freeze()  # or each child's first collection would copy every page
    gc.enable()
    transport.send(agent, runtime)

    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in processes.WARNINGS}
    with contextlib.suppress(ConnectionError):
        while True:
            ready = select.select([agent, woken], [], [])[0]
            if woken in ready:
                woken.recv(4096)
                for ended in processes.reap_children():
                    transport.send(agent, ended)
            if agent not in ready:
                continue
            role, descriptors, _, _ = socket.recv_fds(agent, 1, 2)
            if not role:
                break
            if role == CHECK:
                transport.send(agent, files == _module_times())
                continue
            if role in (OUTLAST, SUCCUMB):  # the agent's death still shows, as its socket's end
                for number, handler in usual.items():
                    signal.signal(number, signal.SIG_IGN if role == OUTLAST else handler)
                transport.send(agent, True)
                continue
            spawn = bool(runtime.unsafe_to_fork)
            pid = _spawn(role, descriptors) if spawn else os.fork()
            if not pid:
                signal.set_wakeup_fd(-1)
                for own in (agent, woken, wake):
                    own.close()
                _become(role, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            transport.send(agent, pid)
    _leave(scratch)


def _warm_up(
    scratch: str, preload: list[str], import_path: list[str], native_decision: str | None = None
) -> None:
    """Do everything that all ranks would otherwise do each for itself."""
    gc.disable()
    from nbdist.rank import pinning

    own = dict(os.environ)
    quiet = {**pinning.import_environment(own), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    os.environ.update(quiet)
    try:
        from nbdist.rank import main as rank_main

        rank_main.prepare(scratch, import_path)
        from nbdist.rank.native import gate

        gate.settle(native_decision)  # before an import can start a thread
        for name in preload:
            importlib.import_module(name)
        pinning.prepare()
    except BaseException as error:
        from nbdist.rank.shell.tracebacks import format_exception  # it leaves our frames out

        print(format_exception(error), file=sys.stderr, flush=True)
        os._exit(1)
    for name, value in quiet.items():
        if os.environ.get(name) == value:
            del os.environ[name]
            os.environ.update({name: own[name]} if name in own else {})
    sys.stdout.flush()


def _become(role: bytes, descriptors: list[int]) -> NoReturn:
    """Turn this child into a rank or the store."""
    try:
        os.setpgid(0, 0)
        processes.signal_on_parent_death(signal.SIGKILL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if role == RANK:
            from nbdist.rank.main import serve as serve_rank

            serve_rank(*descriptors)
        else:
            from nbdist.node.store import serve as serve_store

            serve_store(*descriptors)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _spawn(role: bytes, descriptors: list[int]) -> int:
    """Start a child afresh, where forking is not safe."""
    from nbdist.rank.native import memory

    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    arguments = [*sys.argv[1:3], memory.closed, role.decode(), *map(str, descriptors)]
    command = processes.python_command(sys.executable, "nbdist.node.forkserver", *arguments)
    return os.posix_spawn(sys.executable, command, os.environ)


def _describe_runtime() -> Runtime:
    import torch
    import torch.distributed as dist

    return Runtime(
        python=".".join(map(str, sys.version_info[:3])),
        torch=str(torch.__version__),
        gpu_build=bool(torch.version.cuda or torch.version.hip),
        backends=tuple(filter(dist.is_backend_available, dist.Backend.backend_list)),
        unsafe_to_fork=_why_unsafe_to_fork(),
        nccl_settings=nccl_settings.in_force(os.environ),
    )


def _why_unsafe_to_fork() -> str:
    import torch

    if sys.platform != "linux":
        return f"forking is not safe on {sys.platform}"
    if torch.cuda.is_initialized():
        return "an import has initialized CUDA"
    # This also catches cuInit and torch's thread pools. jemalloc restarts its threads itself.
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as comm:
            names.append(comm.read())
    if sum(not name.startswith("jemalloc") for name in names) > 1:
        return "an import has started threads"
    return ""


def _module_times() -> dict[str, int]:
    """When each imported file last changed, to notice an upgrade or an edit before a restart."""
    times = {}
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, OSError, TypeError):
            path = object.__getattribute__(module, "__file__")  # lazy modules stay asleep
            times[path] = os.stat(path).st_mtime_ns
    return times


def _leave(scratch: str) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it comes again for each of the agent's threads
    processes.kill_descendants()
    processes.reap_children()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
