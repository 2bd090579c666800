"""What one rank tells of an expression, for show and peek. Its size is bounded."""

from typing import NamedTuple

from nbdist.values.names import Names
from nbdist.values.summary import Summary

Box = tuple[tuple[int, int], ...]  # the start and the end in each dimension


class ShardPlace(NamedTuple):
    """This rank's part of a DTensor."""

    mesh_names: tuple[str, ...]
    box: Box | None
    unplaced: str = ""  # why there is no box


class ParameterRow(NamedTuple):
    """Parameters that differ only in the numbers in their names."""

    names: Names
    shape: tuple[int, ...] | None
    dtype: str
    placement: str
    local_shape: tuple[int, ...] | None
    nbytes: int  # of each, on this rank


class Inventory(NamedTuple):
    """What a rank has of a model or an optimizer."""

    parameters: tuple[ParameterRow, ...]
    unlisted: int  # parameters
    layers: tuple[Names, ...]  # the outermost ones, which tell the stages of a pipeline apart
    nbytes: dict[str, int]  # by role. There is no state if no optimizer was found.
    devices: tuple[str, ...]
    is_sharded: bool


class Flaw(NamedTuple):
    """Entries with values that are not finite."""

    names: Names
    nans: bool
    infinities: bool


class Look(NamedTuple):
    value: Summary | None = None  # its counts, bytes and checksum cover all that it holds
    error: str = ""
    piece: ShardPlace | None = None
    holdings: Inventory | None = None
    entries: tuple[tuple[str, Summary], ...] = ()  # the first ones of a container
    flaws: tuple[Flaw, ...] = ()  # likewise
    notes: tuple[str, ...] = ()
    cut_a_pass: bool = False  # the error has come out of a model
