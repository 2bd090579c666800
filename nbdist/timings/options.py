"""Options of `p2p` and `collectives`."""

import re
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.parser import option, options_of
from nbdist.text import units
from nbdist.text.ranges import parse_lists

BACKENDS = ("gloo", "nccl")
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")

_DEFAULT_BUDGET_S = 8.0
_MOST_SIZES = 64
_PAIRS = "all, ranks such as 0-3, or SOURCE:DESTINATION such as 0:1,2:4-7"

# Sources and destinations: every source is timed to every destination.
PairGroup = tuple[tuple[int, ...], tuple[int, ...]]


def _items(value: Any, flag: str) -> list[str]:
    """At least one, so that an empty list is refused like empty text."""
    listed = values.items(value, flag) or [""]
    return [part.strip() for item in listed for part in str(item).split(",")]


def _sizes(value: Any, flag: str) -> tuple[int, ...]:
    wanted = "sizes in bytes such as 40000,1MiB, or a range such as 1KiB-16MiB"
    found: set[int] = set()
    for item in _items(value, flag):
        ends = [units.parse_size(end) for end in re.split(r"-|\.\.|:", item)]
        first, last = ends[0], ends[-1]
        if len(ends) > 2 or first is None or last is None:
            raise values.refuse(flag, wanted, item or value)
        if last < first:
            raise OptionError(
                f"{flag} has the range {item}, which runs backwards.\nPut the smaller size first."
            )
        found |= {first << step for step in range((last // first).bit_length())} | {last}
    if len(found) > _MOST_SIZES:
        raise OptionError(f"{flag} names {len(found)} sizes.\nChoose {_MOST_SIZES} at most.")
    return tuple(sorted(found))


def _pairs(value: Any, flag: str) -> tuple[PairGroup, ...] | str:
    if isinstance(value, str) and value == "all":
        return value
    listed = values.items(value, flag)
    items = _items(
        [":".join(map(str, p)) if isinstance(p, tuple | list) else p for p in listed], flag
    )
    for item in items:
        if not re.fullmatch(r"\d+-\d+|\d+(-\d+)?:\d+(-\d+)?", item):
            raise values.refuse(flag, _PAIRS, item or value)
    sides = parse_lists((item.split(":")[side] for item in items for side in (0, -1)), flag)
    groups = tuple(zip(sides[::2], sides[1::2], strict=True))
    for sources, destinations in groups:
        if len({*sources, *destinations}) == 1:
            raise OptionError(f"{flag} pairs rank {sources[0]} with itself.\nName two ranks.")
    return groups


def _among(choices: tuple[str, ...]) -> values.Reader:
    def read(value: Any, flag: str) -> tuple[str, ...]:
        one = values.choice(*choices)
        return tuple(dict.fromkeys(one(item.lower(), flag) for item in _items(value, flag)))

    return read


@dataclass(frozen=True)
class SweepOptions:
    sizes: tuple[int, ...] | None = option(
        None,
        _sizes,
        "SIZES",
        "Message sizes, as in 40000,1MiB. A range such as 1KiB-16MiB doubles at each step.",
    )
    backend: tuple[str, ...] | None = option(
        None,
        _among(BACKENDS),
        "gloo,nccl",
        "The backends to time, side by side. The default is the one that the ranks' device uses.",
    )
    budget: float | None = option(
        None, values.seconds, "S", "The time to spend on each backend. The default is up to 8 s."
    )

    @property
    def seconds(self) -> float:
        return self.budget or _DEFAULT_BUDGET_S


@dataclass(frozen=True)
class P2POptions(SweepOptions):
    pairs: tuple[PairGroup, ...] | str | None = option(
        None,
        _pairs,
        "PAIRS",
        f"Which pairs to time: {_PAIRS}. The default is all, or a sample of a large cluster.",
    )
    window: int | None = option(
        None,
        values.whole_number(1, 1024),
        "N",
        "Messages in flight when bandwidth is timed. The default is 64, and fewer of large ones.",
    )


@dataclass(frozen=True)
class CollectiveOptions(SweepOptions):
    ops: tuple[str, ...] = option(
        OPERATIONS, _among(OPERATIONS), "NAMES", f"Some of {', '.join(OPERATIONS)}."
    )
    ranks: tuple[int, ...] | None = option(
        None, values.number_list, "RANKS", "Time a group of these ranks only, as in 0,2-3."
    )


P2P_OPTIONS = options_of(P2POptions)
COLLECTIVE_OPTIONS = options_of(CollectiveOptions)
