"""Folds the frames of libraries, for stacks and tracebacks alike."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

F = TypeVar("F")


def fold_libraries(
    frames: Sequence[F], is_users: Callable[[F], bool], innermost: int
) -> Iterator[F | str]:
    """The user's frames and a few `innermost` ones, with a line in place of each run of others."""
    runs = [(users, list(run)) for users, run in groupby(frames, is_users)]
    for number, (users, run) in enumerate(runs, 1):
        kept = run if users else run[-innermost:] if number == len(runs) else []
        if count := len(run) - len(kept):
            yield f"  inside {count} library frame{'s' * (count > 1)}, then"
        yield from kept
