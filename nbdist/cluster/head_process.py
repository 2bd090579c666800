"""A head's process: one that this kernel starts, or a kept one that it finds."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from nbdist.errors import StartError
from nbdist.protocol.agent_config import Keys
from nbdist.protocol.status import WAY_BACK_FILE
from nbdist.system import processes

_STOP_SECONDS = 30.0
_LEAST_ROOM = 256 * 1024


@dataclass
class HeadProcess:
    id: str
    folder: str
    pid: int
    birth: str | None
    port: int = 0
    keys: Keys = Keys("", "", "")  # noqa: RUF009 (it is frozen)
    child: subprocess.Popen[bytes] | None = None  # if this process started it

    @classmethod
    def start(cls, token: str, prestart: bytes = b"") -> HeadProcess:
        cluster_id = secrets.token_hex(4)
        folder = ""
        try:
            folder = tempfile.mkdtemp(prefix=f"nbdist-{cluster_id}-")
            if shutil.disk_usage(folder).free < _LEAST_ROOM:  # not even for a failure's log
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
            arguments = (cluster_id, folder, str(os.getpid()), token)
            with open(os.path.join(folder, "head.log"), "wb") as log:
                # A session of its own keeps Jupyter's interrupts, which go to the group, from it.
                child = subprocess.Popen(
                    processes.python_command(sys.executable, "nbdist.head.boot", *arguments),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                )
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise StartError(
                f"Cannot start the cluster's head: {error}.\n"
                "It needs a little room in the temporary folder. TMPDIR chooses another."
            ) from None
        head = cls(cluster_id, folder, child.pid, processes.birth_of(child.pid), child=child)
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError), child.stdin as order:
            order.write(prestart)
        with child.stdout as announcement:
            line = announcement.readline()
        if not line:
            child.wait()
            reason = head.death()
            head.end()
            raise StartError(reason)
        address = json.loads(line)
        head.port, head.keys = address["port"], Keys(**address["keys"])
        return head

    @property
    def alive(self) -> bool:
        if self.child:
            return self.child.poll() is None
        return processes.birth_of(self.pid) == self.birth

    def log(self, name: str) -> str:
        """All of `head.log` or a rank's log, with what came before it."""
        files = (Path(self.folder, f"{name}.log{end}") for end in (".old", ""))
        return b"".join(f.read_bytes() for f in files if f.exists()).decode(errors="replace")

    def way_back(self) -> str:
        """How to load the last save that the head knew of, even if it is dead or stuck."""
        try:
            return Path(self.folder, WAY_BACK_FILE).read_text("utf-8", "replace")
        except OSError:
            return ""

    def death(self) -> str:
        status = self.child.returncode if self.child else None
        if status == 0:
            return "The cluster was stopped from outside this notebook."
        fact = f"The cluster's head {processes.describe_exit(status)}."
        return processes.with_log(fact, processes.log_tail(os.path.join(self.folder, "head.log")))

    def end(self) -> None:
        """End the head, which ends all else, and wait until it has."""
        for number in (signal.SIGINT, signal.SIGKILL):  # at SIGTERM, --autosave would save
            if not self.alive:
                break
            if number == signal.SIGKILL:
                processes.kill_descendants(self.pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
            deadline = time.monotonic() + _STOP_SECONDS
            while self.alive and time.monotonic() < deadline:
                time.sleep(0.005)
        shutil.rmtree(self.folder, ignore_errors=True)
