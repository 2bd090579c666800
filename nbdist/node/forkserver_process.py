"""Starts a fork server. It imports little, since `boot` runs it before anything else."""

import json
import os
import socket
import subprocess
import sys
import tempfile

from nbdist.protocol.agent_config import ForkserverConfig
from nbdist.system import processes
from nbdist.system.environment import inheritable


class ForkserverProcess:
    def __init__(self, config: ForkserverConfig, scratch_parent: str) -> None:
        self.config = config
        parent = scratch_parent if os.access(scratch_parent, os.W_OK) else None
        self.scratch = tempfile.mkdtemp(prefix="nbdist-node-", dir=parent)
        self.log = os.path.join(self.scratch, "forkserver.log")
        self.connection, theirs = socket.socketpair()
        imports = json.dumps([config.preload, config.import_path])
        arguments = self.scratch, imports, str(theirs.fileno())
        environ = {
            **inheritable(os.environ),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            **config.env,
        }
        with theirs, open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                processes.python_command(sys.executable, "nbdist.node.forkserver", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=config.folder if os.path.isdir(config.folder) else None,
                env=environ,
                start_new_session=True,
            )
