"""What the ranks take over from the kernel."""

from __future__ import annotations

import os
import site
import sys
import sysconfig

from nbdist.environment import inheritable
from nbdist.errors import StartError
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
    """sys.path without this Python's own library, which the ranks' Python has its own of."""
    own = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    own |= {*site.getsitepackages(), site.getusersitepackages()}
    version = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    inside = tuple(folder + os.sep for folder in own)
    return tuple(
        entry
        for entry in map(str, sys.path)
        if entry not in own and not entry.startswith(inside) and not entry.endswith(version)
    )
