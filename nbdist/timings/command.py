"""`p2p` and `collectives` as commands, in a notebook and in a terminal."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import Option, read_arguments
from nbdist.timings.options import COLLECTIVE_OPTIONS, P2P_OPTIONS, CollectiveOptions, P2POptions

if TYPE_CHECKING:
    from nbdist.timings.options import SweepOptions
    from nbdist.timings.stored import Timings


def file_to_write(value: Any, flag: str) -> str:
    """Checked before the timing, which would otherwise be lost."""
    path = os.path.expanduser(values.text(value, flag))
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise OptionError(
            f"{flag} cannot write {path}.\nName a file in a folder of yours that exists."
        )
    return path


_FILE_OPTIONS = (
    Option("save", file_to_write, "Save the result as JSON, or as .csv or .svg.", "FILE"),
    Option("compare", values.text, "Compare with a result that was saved as JSON.", "FILE"),
)


@dataclass(frozen=True)
class TimingRequest:
    sweep: SweepOptions
    cluster: dict[str, Any]  # the cluster options that were given
    save: str | None
    earlier: Timings | None
    json: bool


@dataclass(frozen=True)
class Command:
    name: str
    make_sweep: Callable[..., SweepOptions]
    own: Sequence[Option]

    @property
    def options(self) -> tuple[Option, ...]:
        """--backend names what to time, and the cluster's own backend plays no part."""
        cluster = (each for each in CLUSTER_OPTIONS if each.name != "backend")
        return (*self.own, *_FILE_OPTIONS, *cluster)

    def read(self, argv: Sequence[str], *more: Option) -> TimingRequest:
        from nbdist.timings.stored import load_timings

        given, _ = read_arguments(argv, (*self.options, *more))
        sweep = self.make_sweep(**{o.name: given.pop(o.name) for o in self.own if o.name in given})
        save, path, as_json = (given.pop(name, None) for name in ("save", "compare", "json"))
        earlier = load_timings(path) if path else None
        if earlier and earlier.kind != self.name:
            raise OptionError(
                f"--compare names a result of {earlier.kind}.\nGive an earlier one of {self.name}."
            )
        return TimingRequest(sweep, given, save, earlier, bool(as_json))


P2P = Command("p2p", P2POptions, P2P_OPTIONS)
COLLECTIVES = Command("collectives", CollectiveOptions, COLLECTIVE_OPTIONS)
