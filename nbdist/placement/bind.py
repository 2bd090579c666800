"""The values of `--bind`, and the variables that compete with it."""

import reprlib
from collections.abc import Mapping

from nbdist.errors import OptionError
from nbdist.text.ranges import parse_lists

MODES = ("auto", "local", "none")

CpuMap = tuple[tuple[int, ...], ...]


def parse_bind(text: str) -> str | CpuMap:
    """One of MODES, or the CPUs of each local rank."""
    if text in MODES:
        return text
    parts = text.split(":")
    if not all(part.strip()[:1].isdigit() for part in parts):
        raise OptionError(
            f"--bind takes auto, local, none or a map, not {reprlib.repr(text)}.\n"
            "A map is one CPU list per local rank, joined by colons, as in 0-3:4-7."
        )
    return tuple(tuple(sorted(cpus)) for cpus in parse_lists(parts, "--bind"))


def openmp_binding(environ: Mapping[str, str]) -> list[str]:
    """The variables by which the user asks an OpenMP runtime to bind its threads itself."""
    names = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
    off = ("", "false", "disabled", "none")
    return [name for name in names if environ.get(name, "").lower() not in off]
