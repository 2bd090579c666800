"""What an option is, and how a line, an argument list or keywords become checked values."""

import dataclasses
import shlex
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values

_OUTPUT = "Every rank's output comes to the notebook: see --show and %nbdist logs."

# torchrun's flags that have no place here, and why.
_TORCHRUN_ONLY = {
    "node_rank": (
        "nbdist starts all nodes at once, in the order of --hosts or of the Slurm job. For nodes "
        "that you start yourself, it is an option of `nbdist join`."
    ),
    "max_restarts": "Ranks are never restarted together: a dead one is replaced, and others go on.",
    "monitor_interval": "A rank's death is noticed at once, without polling.",
    "rdzv_conf": "Its join_timeout is --start-timeout here, and its last_call_timeout --last-call.",
    "local_addr": "Nodes find their own addresses. Choose their network with --interface.",
    "start_method": "Ranks are forked wherever that is safe, and spawned otherwise.",
    "numa_binding": "Ranks are bound by default: see --bind.",
    "role": "All ranks have one role. To run a cell on some of them, use --ranks.",
    "log_dir": _OUTPUT,
    "redirects": _OUTPUT,
    "tee": _OUTPUT,
    "local_ranks_filter": _OUTPUT,
}

# What word processors put in place of hyphens and quotes.
_LOOKALIKES = (
    "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
    "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u2032\u2033"
)


@dataclass(frozen=True)
class Option:
    name: str  # as in Python: with underscores
    read: values.Reader
    help: str
    metavar: str = ""  # empty for a switch
    aliases: tuple[str, ...] = ()
    repeats: bool = False
    bare: Any = None  # the value when none follows, for an option whose value may be left out

    @property
    def flag(self) -> str:
        return flag_of(self.name)


JSON = Option("json", values.switch, "Print JSON alone.")


def flag_of(name: str) -> str:
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


def option(default: Any, read: values.Reader, metavar: str, help: str, **more: Any) -> Any:
    """A dataclass field that is also an option."""
    described = {"read": read, "metavar": metavar, "help": help, **more}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=described)
    return dataclasses.field(default=default, metadata=described)


def options_of(holder: Any) -> tuple[Option, ...]:
    """The options among a dataclass's fields."""
    return tuple(Option(f.name, **f.metadata) for f in dataclasses.fields(holder) if f.metadata)


def split_line(line: str) -> list[str]:
    """Split a magic's line as a shell would, dropping a trailing comment."""
    if len(line) > values.LONGEST:
        raise OptionError(
            f"The line has {len(line):,} characters, and {values.LONGEST:,} are the most.\n"
            "Copy large values to the ranks with %nbdist push."
        )
    plain: list[str] = []
    quote = ""
    escaped = False
    for character in line:
        if escaped or (character == "\\" and quote != "'"):
            escaped = not escaped
        elif quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        elif character == "#" and (not plain or plain[-1] == " "):
            break
        elif character.isspace():
            character = " "
        elif misleads(character):
            raise pasted_error(character)
        plain.append(character)
    try:
        return shlex.split("".join(plain))
    except ValueError:
        cause = f"the quote {quote} is never closed" if quote else "it ends in a backslash"
        raise OptionError(f"Cannot read {values.brief(line.strip())}: {cause}.") from None


def find_option(spelling: str, options: Sequence[Option]) -> Option:
    """The option for a flag or a keyword, with hyphens or underscores."""
    name = spelling.lstrip("-").replace("-", "_")
    known = {alias: each for each in options for alias in (each.name, *each.aliases)}
    if name in known:
        return known[name]
    if character := first_pasted(spelling):
        raise pasted_error(character)
    spell = flag_of if spelling.startswith("-") else str
    if name in _TORCHRUN_ONLY and "nnodes" in known:
        raise OptionError(f"torchrun's {spelling} does not apply here.\n{_TORCHRUN_ONLY[name]}")
    fix = values.suggest(spell(name), map(spell, known))
    if not fix:
        listed = ", ".join(spell(each.name) for each in options)
        fix = f"The options are {listed}." if options else "No options apply here."
    raise OptionError(f"There is no option {spelling}.\n{fix}")


def read_keywords(keywords: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """Check options given in Python. None means not given."""
    given: dict[str, Any] = {}
    for spelling, value in keywords.items():
        found = find_option(spelling, options)
        if value is None:
            continue
        if found.name in given:
            raise OptionError(f"{found.flag} is given twice.\nKeep one of them.")
        given[found.name] = read_value(found, value, found.flag)
    return given


def read_value(found: Option, value: Any, spelling: str) -> Any:
    """Check one option's value. A refusal calls the option by this spelling."""
    if isinstance(value, str):
        value = str.__str__(value)  # a subclass's own may say something else, as an enum's does
    try:
        checked = found.read(value, spelling)
    except OptionError:
        texts = [each for each in values.several(value) if isinstance(each, str)]
        if character := first_pasted("".join(texts)):
            raise pasted_error(character, f"The value of {spelling} contains") from None
        raise
    except (TypeError, ValueError, RecursionError):
        if isinstance(value, str):
            raise
        # An array, say, which fails when it is compared, counted or written out.
        raise OptionError(
            f"{spelling} cannot take {values.brief(value)}.\nGive it as text, as on a line."
        ) from None
    if isinstance(checked, str) and "\u00a0" in checked:  # no shell takes it for a space
        raise pasted_error("\u00a0", f"The value of {spelling} contains")
    return checked


def read_arguments(
    argv: Sequence[str], options: Sequence[Option], words: int = 0
) -> tuple[dict[str, Any], list[str]]:
    """Check an argument list: the options by name, and up to `words` other arguments."""
    _refuse_pasted(argv)
    raw: dict[str, Any] = {}
    rest: list[str] = []
    waiting = list(reversed(argv))
    while waiting:
        argument = waiting.pop()
        if not _is_flag(argument):
            rest.append(argument)
            continue
        spelling, equals, attached = argument.partition("=")
        found = find_option(spelling, options)
        value = attached if equals else _take_value(found, waiting)
        if found.repeats:
            raw.setdefault(found.name, []).append(value)
        elif raw.setdefault(found.name, value) != value:
            raise OptionError(
                f"{found.flag} is given twice, as {raw[found.name]} and as {value}.\n"
                "Keep one of them."
            )
    given = read_keywords(raw, options)
    if len(rest) > words:
        raise OptionError(
            f"Did not expect {values.brief(rest[words])} here.\n"
            "Options start with --, and a value with spaces needs quotes."
        )
    return given, rest


def _refuse_pasted(argv: Sequence[str]) -> None:
    """A shell lets a long dash or a curly quote through, as the start of an ordinary word."""
    for argument in argv:
        start = argument.partition("=")[2] if _is_flag(argument) else argument.lstrip("-")
        if start and misleads(start[0]):
            raise pasted_error(start[0])


def _is_flag(argument: str) -> bool:
    return argument.startswith("--") or (argument.startswith("-") and argument[1:2].isalpha())


def _take_value(found: Option, waiting: list[str]) -> Any:
    if not found.metavar:
        return True
    if waiting and not _is_flag(waiting[-1]):
        return waiting.pop()
    if found.bare is not None:
        return found.bare
    raise OptionError(
        f"{found.flag} needs a value: {found.flag} {found.metavar}.\n"
        f"Join one that starts with a hyphen by =, as in {found.flag}=VALUE."
    )


def spell_option(found: Option, value: Any) -> str:
    """An option as the user would type it."""
    if not found.metavar or value is True:
        return found.flag if value else ""
    if value is None and found.metavar.endswith("|off"):
        return f"{found.flag} off"
    if isinstance(value, Mapping):
        items = [f"{key}={each}" for key, each in value.items()]
    elif isinstance(value, tuple):
        items = list(map(str, value)) if found.repeats else [",".join(map(str, value))]
    else:
        items = [f"{value:.15g}" if isinstance(value, float) else str(value)]
    return " ".join(
        f"{found.flag}{'=' if item.startswith('-') else ' '}{shlex.quote(item)}" for item in items
    )


def describe_options(options: Sequence[Option]) -> str:
    """The help text for some options."""
    lines = []
    for each in options:
        metavar = f"[{each.metavar}]" if each.bare is not None else each.metavar
        others = "".join(f", {flag_of(alias)}" for alias in each.aliases)
        lines.append(f"  {each.flag}{others} {metavar}".rstrip())
        lines += textwrap.wrap(each.help, 88, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def misleads(character: str) -> bool:
    """Whether it passes for a hyphen or a quote, or cannot be seen at all."""
    return character in _LOOKALIKES or unicodedata.category(character) == "Cf"


def first_pasted(text: str) -> str | None:
    """The first character that misleads, or that passes for a space."""
    odd = (c for c in text if misleads(c) or (c != " " and unicodedata.category(c) == "Zs"))
    return next(odd, None)


def pasted_error(character: str, holder: str = "The options contain") -> OptionError:
    return OptionError(
        f"{holder} {unicodedata.name(character, 'a character')} (U+{ord(character):04X}), "
        "which comes with text pasted from a document.\n"
        "Type them again with plain hyphens, plain spaces and straight quotes."
    )
