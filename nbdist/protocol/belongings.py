"""What a rank tells the head before an automatic save or a release."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Surroundings:
    """What cells have changed around the variables. It may hold secrets, so no file gets it."""

    folder: str | None
    environ: Mapping[str, str | None]  # None for one that was removed


@dataclass(frozen=True)
class Belongings:
    names: frozenset[str]  # of the user's variables
    models: Mapping[str, str]  # by name, the cell that bound each; or a token, for one in an object
    at_work: tuple[str, ...]  # what runs the user's code between cells, as in "the thread eval"
    has_group: bool
    surroundings: Surroundings
