"""A number with its noun, as in `1 node` and `2 nodes`."""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
