"""What the ranks take over from the kernel."""

import functools
import os
import site
import sys
import sysconfig

from nbdist.errors import StartError
from nbdist.launch import choice, prestart
from nbdist.launch.agent_command import agent_command
from nbdist.options.cluster import ClusterOptions
from nbdist.options.values import is_passable
from nbdist.protocol.agent_config import ForkserverConfig
from nbdist.protocol.run import PACKAGES, STANDARD_LIBRARY
from nbdist.protocol.status import KernelOrigin
from nbdist.system.environment import inheritable


def origin() -> KernelOrigin:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise StartError(
            "Cannot start the ranks in the notebook's folder: it no longer exists.\n"
            "Change to another with %cd."
        ) from None
    environ = inheritable(os.environ)
    environ.pop("PYTEST_CURRENT_TEST", None)  # it changes with each test: no cause to relaunch
    return KernelOrigin(sys.executable, folder, environ)


def order_prestart(options: ClusterOptions) -> bytes:
    """Empty unless the launcher is sure to be the local one, with no command to run first."""
    here = origin()
    if options.setup or not choice.is_surely_local(options, here):
        return b""
    command = agent_command(options.python or here.python, setup=None)
    forkserver = ForkserverConfig(
        here.folder, dict(options.env), list(options.preload), list(import_path())
    )
    return prestart.order(command, here.folder, here.environ, vars(forkserver))


def import_path() -> tuple[str, ...]:
    """sys.path, with markers for this Python's own folders, since the ranks' may be another."""
    entries = (os.fsdecode(each) for each in sys.path if isinstance(each, str | os.PathLike))
    return tuple(dict.fromkeys(map(_marked, filter(is_passable, entries))))


@functools.lru_cache(maxsize=256)
def _marked(entry: str) -> str:
    def is_in(*folders: str) -> bool:
        return (entry + os.sep).startswith(tuple(folder + os.sep for folder in folders))

    if is_in(*site.getsitepackages(), site.getusersitepackages()):
        return PACKAGES
    zipped = entry.endswith(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    return STANDARD_LIBRARY if zipped or is_in(sysconfig.get_path("stdlib")) else entry
