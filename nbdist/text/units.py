"""Sizes, times and rates in words. GB is 10⁹ bytes, and GiB is 2³⁰."""

import re
from decimal import Decimal

_DECIMAL = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_FACTORS = {
    "": 1,
    "b": 1,
    **{name.lower(): factor for name, factor in (_DECIMAL | _BINARY).items()},
    **{name[0].lower(): factor for name, factor in _BINARY.items()},  # as nccl-tests reads 8M
}


def parse_size(text: str) -> int | None:
    """The bytes in `40000`, `40kB` or `1.5MiB`. None unless that is a whole number above zero."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([A-Za-z]*)\s*", text)
    if not match or match[2].lower() not in _FACTORS:
        return None
    size = Decimal(match[1]) * _FACTORS[match[2].lower()]
    return int(size) if size > 0 and size == int(size) else None


def size(count: float) -> str:
    for name, factor in reversed(_BINARY.items()):
        if count >= factor and count % factor == 0 and count % 1000 and count < 1024 * factor:
            return f"{count // factor:.0f} {name}"
    for name, factor in reversed(_DECIMAL.items()):
        if count >= factor:
            return f"{figure(count / factor, zeros=False)} {name}"
    return f"{count:.0f} B"


def duration(seconds: float, zeros: bool = True) -> str:
    for name, factor in (("s", 1), ("ms", 1e-3)):
        if abs(seconds) >= factor * 0.9995:
            return f"{figure(seconds / factor, zeros)} {name}"
    return f"{figure(seconds * 1e6, zeros)} µs"


def age(seconds: float) -> str:
    for name, factor in (("h", 3600), ("min", 60)):
        if seconds >= 2 * factor:
            return f"{seconds / factor:.0f} {name}"
    return f"{seconds:.0f} s"


def rate(gb_per_s: float, zeros: bool = True) -> str:
    for name, factor in (("GB/s", 1), ("MB/s", 1e-3)):
        if gb_per_s >= factor * 0.9995:
            return f"{figure(gb_per_s / factor, zeros)} {name}"
    return f"{figure(gb_per_s * 1e6, zeros)} kB/s"


def times(ratio: float) -> str:
    return f"{ratio:.1f} times" if ratio < 9.95 else f"{float(f'{ratio:.2g}'):,.0f} times"


def figure(value: float, zeros: bool = True) -> str:
    """Three significant digits, and no exponent."""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    text = format(Decimal(f"{value:.2e}"), "f")
    return text if zeros else text.rstrip("0").rstrip(".")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
