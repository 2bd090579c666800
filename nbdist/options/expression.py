"""The Python expression of show, diff, peek and eval, and the options around it."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.parser import Option

_LEADING = re.compile(r"""\s*(--help\b|--[A-Za-z][\w-]*(=|\s+|$)("[^"]*"|'[^']*'|\S*))""")
_FLAG = re.compile(r"\s--([A-Za-z][\w-]*)")
_MOST_FLAGS = 50  # each costs a parse of the line


def read_tolerance(value: Any, flag: str) -> float:
    try:
        number = math.nan if isinstance(value, bool | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= 1e9:
        raise values.refuse(flag, "a number from 0 to 1e9, such as 1e-5", value)
    return number


SHOW_OPTIONS = (Option("ranks", values.number_list, "Only these ranks, as in 0,2-3.", "RANKS"),)
DIFF_OPTIONS = (
    *SHOW_OPTIONS,
    Option("rtol", read_tolerance, "Allow differences of this share of a value. Default: 0.", "X"),
    Option("atol", read_tolerance, "Allow differences of this size. Default: 0.", "X"),
)


def split_expression(line: str, options: Sequence[Option]) -> tuple[str, str]:
    """The expression as it was typed, and the options that stand before and after it."""
    start = 0
    while leading := _LEADING.match(line, start):
        start = leading.end()
    before, rest = line[:start], line[start:].strip()
    flags = list(_FLAG.finditer(rest[: values.LONGEST]))[-_MOST_FLAGS:]
    # With the brackets, a flag inside a comment is none, like one inside a string.
    ends = [each for each in flags if not _fault(f"({rest[: each.start()]})")]
    known = {"help", *(each.name for each in options)}
    end = next((each.start() for each in ends if each[1] in known), len(rest))
    if ends and _fault(rest[:end]):  # `a --b` is Python, but `a --rank 0` is a misspelt option
        end = ends[0].start()
    return rest[:end].strip(), before + rest[end:]


def read_expression(expression: object, verb: str) -> str:
    if not isinstance(expression, str):
        raise OptionError(
            f"{verb} takes an expression as text, not {type(expression).__name__}.\n"
            f'Put it in quotes, as in cluster.{verb}("x").'
        )
    text = str.strip(expression)
    if not text:
        raise OptionError(f"{verb} needs an expression.\nName a variable on the ranks, as in x.")
    if len(text) > values.LONGEST:
        raise OptionError(
            f"The expression has {len(text):,} characters, and {values.LONGEST:,} are the most.\n"
            "Copy large values to the ranks with %nbdist push."
        )
    if not (fault := _fault(text)):
        return text
    if not _fault(text, "exec") and not text.startswith("#"):
        raise OptionError(
            f"{verb} takes an expression, and {values.brief(text)} is a statement.\n"
            "Run statements in a %%distributed cell."
        )
    raise OptionError(f"{values.brief(text)} is not a Python expression.\n{fault}")


def _fault(code: str, mode: str = "eval") -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(code, "<expression>", mode, dont_inherit=True)
    except SyntaxError as error:
        return f"SyntaxError: {error.msg}"
    except (ValueError, RecursionError, MemoryError) as error:
        return f"SyntaxError: {str(error) or 'too deeply nested'}"
    return ""
