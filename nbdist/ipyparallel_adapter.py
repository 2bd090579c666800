"""All that nbdist knows about ipyparallel's insides: its controller, engines and client."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbdist.errors import ClusterError

_REGISTRATION_SECONDS = 60
_PROBES = 10  # of a second each; an engine may also be busy with another client's request


def run_controller(folder: str, address: str) -> None:
    """Run a controller that listens on the given address and writes into the given folder."""
    from ipyparallel.controller.app import IPController
    from traitlets.config import Config

    IPController.launch_instance(
        [
            f"--ipython-dir={folder}",
            f"--profile-dir={folder}",
            f"--IPController.engine_ip={address}",
            "--IPController.client_ip=127.0.0.1",
            f"--location={address}",
            "--IPController.enable_curve=True",
            "--nodb",
            "--ping=200",
            # A rank may hold the GIL for any time, and its death is not the controller's to judge.
            "--HeartMonitor.max_heartmonitor_misses=1000000000",
            "--log-level=WARN",
        ],
        # CURVE makes signatures needless, but without a key every client logs a warning.
        config=Config(Session=Config(key=secrets.token_hex(16).encode())),
    )


def read_connections(folder: Path) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """What engines and clients need to connect, once the controller has written it."""
    try:
        engine, client = (
            json.loads((folder / "security" / f"ipcontroller-{side}.json").read_text())
            for side in ("engine", "client")
        )
    except (OSError, ValueError):
        return None
    return engine, client


def register_engine(
    connection: Mapping[str, Any], engine_id: int, shell: Any, serving: Callable[[bool], None]
) -> None:
    """Register this process, whose shell exists already, as an engine.

    It serves whenever the thread's event loop runs. `serving` is told when a request begins and
    ends, and only then does output go to ipyparallel's clients.
    """
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # or debugpy's import warns

    from ipykernel.kernelapp import IPKernelApp
    from ipyparallel.engine.app import IPEngine
    from ipyparallel.engine.kernel import IPythonParallelKernel
    from traitlets.config import Config

    class Engine(IPEngine):  # type: ignore[misc]
        def init_signal(self) -> None:
            """The rank keeps its own signal handlers."""

        def redirect_output(self, iopub_socket: Any) -> None:
            """Output is redirected for each request instead."""

    _forget_engine((IPythonParallelKernel, IPKernelApp))
    config = Config()
    config.IPKernelApp.ipython_dir = shell.ipython_dir
    config.IPKernelApp.default_extensions = []
    config.IPKernelApp.exec_PYTHONSTARTUP = False
    engine = Engine(
        config=config,
        log=logging.getLogger("nbdist.engine"),
        connection_info_env=json.dumps(connection),
        id=engine_id,
        enable_nanny=False,
        max_heartbeat_misses=0,
        timeout=_REGISTRATION_SECONDS,
        user_ns=shell.user_ns,
    )
    engine.log.setLevel(logging.ERROR)
    engine.load_connection_file()
    asyncio.get_event_loop().run_until_complete(engine.register())
    _engines.append(engine)

    kernel = shell.kernel = engine.kernel
    kernel.shell_channel_thread = None
    streams = _streams_of(engine)
    for request in ("apply_request", "execute_request"):
        handler = kernel.shell_handlers[request]
        kernel.shell_handlers[request] = functools.partial(_serve, handler, shell, streams, serving)


_engines: list[Any] = []


def _forget_engine(singletons: tuple[Any, ...]) -> None:
    """Make way for a registration with a new controller."""
    for engine in _engines:
        engine.kernel.shell_stream.close(linger=0)
        engine.kernel.control_thread.stop()
    _engines.clear()
    for singleton in singletons:
        singleton.clear_instance()


def _streams_of(engine: Any) -> tuple[Any, Any]:
    from ipykernel.iostream import OutStream

    stdout, stderr = (
        OutStream(engine.session, engine.kernel.iopub_socket, name, watchfd=False)
        for name in ("stdout", "stderr")
    )
    for stream in (stdout, stderr):
        stream.topic = f"engine.{engine.id}.{stream.name}".encode()
    return stdout, stderr


async def _serve(
    handler: Any,
    shell: Any,
    streams: tuple[Any, Any],
    serving: Callable[[bool], None],
    stream: Any,
    ident: Any,
    parent: Any,
) -> None:
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        shell.set_parent(parent)
        serving(True)
        try:
            if inspect.isawaitable(result := handler(stream, ident, parent)):
                await result
        finally:
            serving(False)


def client_for(connection: tuple[Mapping[str, Any], int], earlier: Any) -> Any:
    """A client that sees all the engines: `earlier`, if that is of the same controller."""
    import ipyparallel

    info, engines = connection
    if earlier is not None:
        if earlier.curve_serverkey == info["curve_serverkey"].encode() and not earlier._closed:
            return earlier
        earlier.close(linger=0)
    # An engine counts only from its first heartbeat, and a client that connects at that very
    # moment never hears of it. So connect again until all are there from the start.
    deadline = time.monotonic() + _REGISTRATION_SECONDS
    probed = False
    while time.monotonic() < deadline:
        client = ipyparallel.Client(connection_info=dict(info), timeout=_REGISTRATION_SECONDS)
        if len(client.ids) == engines:
            if probed:
                return client
            _await_answers(client)
            probed = True  # the user gets a client without the probes in its history
        client.close(linger=0)
        time.sleep(0.1)
    raise ClusterError(
        f"Not all {engines} ranks reached the ipyparallel controller within "
        f"{_REGISTRATION_SECONDS} s.\nCheck that no firewall stands between the nodes and it."
    )


def _await_answers(client: Any) -> None:
    """An engine can count before it has reached the queue, which drops requests until then."""
    for _ in range(_PROBES):
        if client[:].apply_async(int).wait(1):
            return
