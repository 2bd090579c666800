"""How far this rank is with the step of a save or a load, for its side thread to tell."""

_done = _total = 0


def begin(total: int) -> None:
    global _done, _total
    _done, _total = 0, total


def add(count: int) -> None:
    global _done
    _done += count


def read() -> tuple[int, int]:
    """In bytes."""
    return min(_done, _total), _total
