"""A process that cancels our jobs when the head dies, however it dies."""

import contextlib
import os
import subprocess
from collections.abc import Mapping

from nbdist.system import processes

# It reads job ids until its input ends. The name finds a job whose id had not been learnt, and the
# later rounds one that salloc was still submitting, or that a busy controller did not cancel.
_SCRIPT = """\
trap '' HUP INT TERM
exec 3<&0
(
    jobs=
    while read -r job <&3; do
        [ "$job" = done ] && exit
        jobs="$jobs $job"
    done
    for pause in 0 2 5; do
        sleep $pause
        [ -z "$jobs" ] || scancel $jobs
        scancel --user="$2" --name="$1"
    done
) &
"""


class Guard:
    def __init__(self, job_name: str, environ: Mapping[str, str]) -> None:
        reading, self._writing = os.pipe()
        # It leaves our family, because Jupyter ends a kernel by killing all that is below it.
        processes.adopt_orphans(False)
        try:
            subprocess.run(
                ["sh", "-c", _SCRIPT, "nbdist-guard", job_name, str(os.getuid())],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environ,
                start_new_session=True,
            )
        finally:
            processes.adopt_orphans()
            os.close(reading)

    def cover(self, job: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writing, f"{job}\n".encode())

    def leave(self, all_cancelled: bool) -> None:
        if all_cancelled:
            self.cover("done")
        os.close(self._writing)
