"""Lists of ranks, GPUs and CPUs, as in `0-2,5`."""

import re
import reprlib
from collections.abc import Iterable

from nbdist.errors import OptionError

# So that a slip of the finger cannot fill the memory.
LARGEST = 65535
_MOST_IN_ALL = 2**18

_PART = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")


def parse_ranges(text: str, what: str, largest: int = LARGEST) -> tuple[int, ...]:
    """Read a list, keeping its order. `what` names it in errors, as in `--ranks`."""
    numbers: dict[int, None] = {}
    for part in text.split(","):
        match = _PART.fullmatch(part.strip())
        if not match:
            raise OptionError(
                f"{what} takes numbers and ranges such as 0,2-3, not {reprlib.repr(text)}."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise OptionError(
                f"{what} has the range {first}-{last}, which runs backwards.\nWrite {last}-{first}."
            )
        if last > largest:
            raise OptionError(f"{what} has {last}, but numbers there go up to {largest}.")
        for number in range(first, last + 1):
            if number in numbers:
                raise OptionError(
                    f"{what} has {number} twice in {reprlib.repr(text)}.\nName each one once."
                )
            numbers[number] = None
    return tuple(numbers)


def parse_lists(texts: Iterable[str], what: str) -> list[tuple[int, ...]]:
    """Read several lists, which may have numbers in common."""
    lists, total = [], 0
    for text in texts:
        lists.append(parse_ranges(text, what))
        if (total := total + len(lists[-1])) > _MOST_IN_ALL:
            raise OptionError(f"{what} names more than {_MOST_IN_ALL:,} numbers in all.")
    return lists


def format_ranges(numbers: Iterable[int]) -> str:
    """Write numbers in ascending order, with runs joined."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2,5`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranges(distinct)}"


def label(ranks: Iterable[int]) -> str:
    """`[rank 3]`, or `[ranks 0-2,5]`."""
    return f"[{name_ranks(ranks)}]"
