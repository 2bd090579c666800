"""What a rank tells of one value, in place of the value."""

from typing import NamedTuple


class Summary(NamedTuple):
    """The numbers are of what this rank holds: of a DTensor, its shard."""

    type: str
    text: str = ""  # of a plain value, shortened; of a container, its length
    shape: tuple[int, ...] | None = None  # of the whole tensor; None for what is no array
    dtype: str = ""
    placements: tuple[str, ...] = ()
    mesh: tuple[int, ...] = ()  # its shape
    local_shape: tuple[int, ...] | None = None
    device: str = ""
    nbytes: int = 0
    unread: str = ""  # why its values cannot be read: META, LAZY, FREED or OPAQUE
    checksum: int | None = None
    nans: int = 0
    infinities: int = 0
    # Of the finite values, if there are any. Of complex ones, of their magnitudes.
    minimum: float | None = None
    mean: float | None = None
    maximum: float | None = None
    norm: float | None = None


META, LAZY, FREED, OPAQUE = "meta", "lazy", "freed", "opaque"
