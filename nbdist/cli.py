"""The `nbdist` terminal command."""

import os
import sys
from collections.abc import Sequence

from nbdist.commands import demo, export, inspection, join, lifecycle, timings  # noqa: F401
from nbdist.commands.registry import CommandTable, Where
from nbdist.errors import Error, OptionError, RankError
from nbdist.version import __version__

TERMINAL = CommandTable("nbdist", Where.TERMINAL)


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0, 1 for a failure, or 2 for bad options."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if name == "--version":
            print(f"nbdist {__version__}")
        elif name in ("-h", "--help"):
            print(f"Usage: nbdist COMMAND [--help]\n\n{TERMINAL.summary()}")
        elif "-h" in rest or "--help" in rest:
            print(TERMINAL.help(name))
        else:
            return int(TERMINAL.run(name, rest, namespace={}) or 0)
    except Error as error:
        print(error.report if isinstance(error, RankError) else error, file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
