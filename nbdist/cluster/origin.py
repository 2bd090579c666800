"""What the ranks take over from the kernel."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig

from nbdist.environment import inheritable
from nbdist.errors import StartError
from nbdist.messages import PACKAGES, STANDARD_LIBRARY
from nbdist.reports import Origin


def origin() -> Origin:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise StartError(
            "Cannot start the ranks in the notebook's folder: it no longer exists.\n"
            "Change to another with %cd."
        ) from None
    environ = inheritable(os.environ)
    environ.pop("PYTEST_CURRENT_TEST", None)  # it changes with each test: no cause to relaunch
    return Origin(sys.executable, folder, environ)


def import_path() -> tuple[str, ...]:
    """sys.path, with markers for this Python's own folders, since the ranks' may be another."""
    return tuple(dict.fromkeys(_marked(str(entry)) for entry in sys.path))


@functools.lru_cache(maxsize=256)
def _marked(entry: str) -> str:
    def is_in(*folders: str) -> bool:
        return (entry + os.sep).startswith(tuple(folder + os.sep for folder in folders))

    if is_in(*site.getsitepackages(), site.getusersitepackages()):
        return PACKAGES
    zipped = entry.endswith(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    return STANDARD_LIBRARY if zipped or is_in(sysconfig.get_path("stdlib")) else entry
