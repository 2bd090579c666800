"""A process that a launcher runs: an agent, srun, salloc or ssh."""

import asyncio
import contextlib
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from nbdist.errors import StartError
from nbdist.system import processes

_PATIENCE_SECONDS = 3.0


class Child:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        folder: str,
        environ: Mapping[str, str],
        fix: str,
        stdin: bytes = b"",
        started: subprocess.Popen[bytes] | None = None,
    ) -> None:
        """Raises StartError, with `fix`. Its input stays open until we stop it or die."""
        self.log = log
        try:
            self._process = started or processes.start_logged(command, log, folder, environ)
        except OSError as error:
            raise StartError(f"Cannot run {command[0]}: {error.strerror}.\n{fix}") from None
        self._loop = asyncio.get_running_loop()
        self.exit: asyncio.Future[int] = self._loop.create_future()
        threading.Thread(target=self._feed_and_wait, args=(stdin,), daemon=True).start()

    async def ended(self, seconds: float | None = None) -> bool:
        return bool((await asyncio.wait([self.exit], timeout=seconds))[0])

    def tail(self, lines: int = 15) -> str:
        return processes.log_tail(self.log, lines)

    async def stop(self, grace: float = 0.0) -> None:
        """Close its input, and end it if that has not done so after `grace` seconds."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if not await self.ended(grace):
            self._process.terminate()
        if not await self.ended(_PATIENCE_SECONDS):
            processes.kill_descendants(self._process.pid)
            self._process.kill()
        await self.ended()

    def _feed_and_wait(self, stdin: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended, and its log says why
            self._process.stdin.write(stdin)
            self._process.stdin.flush()
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.exit.set_result, status)
