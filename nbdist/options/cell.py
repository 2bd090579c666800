"""Options for one cell, and which cells `%nbdist auto on` sends to the ranks."""

import re
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.parser import option, options_of
from nbdist.text.ranges import format_ranges, name_ranks

_OUR_MAGICS = re.compile(
    r"(%%?distributed|%%local|([\w\s,]+=\s*)?%nbdist|%(re|un)?load_ext\s+nbdist)\b"
)


def _shown(value: Any, flag: str) -> str | tuple[int, ...]:
    if isinstance(value, str) and value.isalpha():
        if value not in ("all", "none"):
            hint = values.suggest(value.lower(), ["all", "none"])
            raise values.refuse(flag, "all, none or ranks such as 0,2-3", value, hint)
        return value
    return values.number_list(value, flag)


@dataclass(frozen=True)
class CellOptions:
    ranks: tuple[int, ...] | None = option(
        None, values.number_list, "RANKS", "Run on these ranks only, as in 0,2-3."
    )
    show: str | tuple[int, ...] = option(
        "all", _shown, "all|none|RANKS", "Whose output is shown. Errors always are."
    )
    timeout: float | None = option(None, values.seconds, "S", "Interrupt the cell after S seconds.")
    check: bool = option(
        False,
        values.switch,
        "",
        "Compare the ranks' operation, shapes and dtypes before each collective.",
    )
    trace: bool = option(
        False, values.switch, "", "Time this cell's sends, receives and collectives."
    )
    safe_steps: str | None = option(
        None, values.on_or_off, "on|off", "The cluster's --safe-steps, for this cell."
    )
    background: bool = option(False, values.switch, "", "Return at once, and keep showing output.")
    atomic: bool = option(
        False, values.switch, "", "Take a snapshot first, and roll back to it if the cell fails."
    )
    check_nan: bool = option(
        False, values.switch, "", "Fail at the first NaN or infinity, and say who made it."
    )
    profile: bool = option(
        False, values.switch, "", "Run torch.profiler on every rank, and show one table."
    )

    def __post_init__(self) -> None:
        if self.ranks and isinstance(self.show, tuple) and set(self.show) - set(self.ranks):
            raise OptionError(
                f"--show names {name_ranks(set(self.show) - set(self.ranks))}, but the cell runs "
                f"on {name_ranks(self.ranks)} only.\nShow ranks that are among --ranks."
            )

    def check_against(self, world_size: int) -> None:
        """Refuse ranks that a cluster of this size lacks."""
        check_ranks(self.ranks or (), world_size, "--ranks")
        if isinstance(self.show, tuple):
            check_ranks(self.show, world_size, "--show")

    def shows(self, rank: int) -> bool:
        return rank in self.show if isinstance(self.show, tuple) else self.show == "all"


def check_ranks(ranks: tuple[int, ...], world_size: int, flag: str) -> None:
    if missing := [rank for rank in ranks if rank >= world_size]:
        raise OptionError(
            f"{flag} names {name_ranks(missing)}, but the cluster has only "
            f"{name_ranks(range(world_size))}.\n"
            f"Ranks count from 0: choose among {format_ranges(range(world_size))}."
        )


CELL_OPTIONS = options_of(CellOptions)


def auto_sends(source: str) -> bool:
    """Whether `auto on` sends this cell to the ranks. Our own magics must stay in the kernel."""
    lines = (line.strip() for line in source.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return bool(first) and not _OUR_MAGICS.match(first)
