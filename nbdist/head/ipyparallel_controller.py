"""The process of the ipyparallel controller."""

from __future__ import annotations

import os
import signal
import sys

from nbdist import ipyparallel_adapter
from nbdist.system import processes


def main() -> None:
    processes.signal_on_parent_death(signal.SIGTERM)
    os.umask(0o077)  # its connection files hold the keys
    ipyparallel_adapter.run_controller(*sys.argv[1:])
