"""Gives a rank the notebook's additions to sys.path, each in the place that it has there."""

import importlib
import site
import sys
from collections.abc import Sequence

from nbdist.protocol.run import PACKAGES, STANDARD_LIBRARY

_taken: set[str] = set()  # each is added only once, so that a rank may remove it


def extend(entries: Sequence[str]) -> None:
    if _taken.issuperset(entries):
        return
    packages = {*site.getsitepackages(), site.getusersitepackages()}
    place = 0
    for entry in entries:
        if entry == STANDARD_LIBRARY:
            place = next(
                (at for at, each in enumerate(sys.path) if each in packages), len(sys.path)
            )
        elif entry == PACKAGES:
            place = len(sys.path)
        elif entry not in _taken and entry not in sys.path:
            sys.path.insert(place, entry)
            place += 1
    _taken.update(entries)
    importlib.invalidate_caches()
